"""Finds who may read a set of inputs, and makes folders that admit nobody else."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from rollcall.config.team import current_umask, has_access_list, make_shared, share, team_of

EVERYONE, OWNER = "everyone", "owner"
Readers = str | int  # one of those two, or the id of a group


def readers_of(paths: Iterable[Path], beside: Path) -> Readers:
    """Says who can read all these paths. Folders that are above `beside` too guard it as well, so they do not count."""
    shared = {beside.resolve(), *beside.resolve().parents}
    files = {path.resolve() for path in paths if path.exists()}
    folders = {folder for file in files for folder in file.parents} - shared
    return narrowest(
        [*(_admitted(file, stat.S_IROTH) for file in files), *(_admitted(f, stat.S_IXOTH) for f in folders)]
    )


def narrowest(several: Iterable[Readers | None]) -> Readers:
    limits = {readers for readers in several if readers not in (None, EVERYONE)}
    if len(limits) > 1:  # no mode says "members of both groups"
        return OWNER
    return next((readers for readers in limits if readers is not None), EVERYONE)


def within_umask(readers: Readers, folder: Path) -> Readers:
    """Narrows the readers to the owner if the umask shuts the folder's team out, so that no teammate counts on it."""
    return OWNER if current_umask() & stat.S_IRGRP and team_of(folder) is not None else readers


def is_narrower_than_usual(readers: Readers, folder: Path) -> bool:
    """Says whether a record that we write in the folder would have more readers. A team can read all of its own."""
    umask = current_umask()
    if (team := team_of(folder)) is not None and readers not in (EVERYONE, team):
        return True
    return readers != EVERYONE and bool(~umask & (0o044 if readers == OWNER else 0o004))


def make_folder(path: Path, readers: Readers | None) -> None:
    """Makes a folder for these readers, or narrows one that exists.

    A team that may read a new one may also write to it.
    """
    make_shared(path.parent)
    is_new = not path.exists()
    path.mkdir(mode=0o700 if readers == OWNER else 0o777 if readers in (None, EVERYONE) else 0o770, exist_ok=True)
    restrict(path, readers)
    if is_new and within_umask(readers or EVERYONE, path.parent) in (EVERYONE, team_of(path.parent)):
        share(path)


def restrict(path: Path, readers: Readers | None) -> None:
    if readers in (None, EVERYONE):
        return
    if isinstance(readers, int) and path.stat().st_gid != readers:
        with contextlib.suppress(OSError):  # we are not in that group
            os.chown(path, -1, readers)
    status = path.stat()
    closed = 0o007 if status.st_gid == readers else 0o077
    if status.st_mode & closed:
        path.chmod(stat.S_IMODE(status.st_mode) & ~closed)


def _admitted(path: Path, bit: int) -> Readers:
    status = path.stat()
    if not status.st_mode & bit << 3:
        return OWNER
    if status.st_mode & bit:
        return EVERYONE
    return OWNER if has_access_list(path) else status.st_gid
