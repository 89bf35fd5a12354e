"""Who may read a set of inputs, and folders that admit nobody else."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

EVERYONE, OWNER = "everyone", "owner"
Readers = str | int  # one of those two, or the id of a group


def readers_of(paths: Iterable[Path], beside: Path) -> Readers:
    """Who can read them all. Folders that are above `beside` too guard it just as well, and so do not count."""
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


def is_narrower_than_usual(readers: Readers) -> bool:
    """Says whether a file that we write, under the user's umask, would have more readers."""
    umask = os.umask(0o077)
    os.umask(umask)
    return readers != EVERYONE and bool(~umask & (0o044 if readers == OWNER else 0o004))


def make_folder(path: Path, readers: Readers | None) -> None:
    """A folder that exists is narrowed, and never widened."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(mode=0o700 if readers == OWNER else 0o777 if readers in (None, EVERYONE) else 0o770, exist_ok=True)
    restrict(path, readers)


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
    with contextlib.suppress(OSError, AttributeError):  # there is no access list, or this is not Linux
        os.getxattr(path, "system.posix_acl_access")
        return OWNER  # the group's bits are then the list's mask, and say nothing of the group
    return status.st_gid
