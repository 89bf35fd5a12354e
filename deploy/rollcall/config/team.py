"""Keeps a team's folder open to the team. Under umask 022, its first user's files would shut the others out."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from rollcall.config.paths import nearest_existing


def team_of(folder: Path) -> int | None:
    """Returns the group of ours that may write to the folder, or to the nearest one above it that exists."""
    folder = nearest_existing(folder)
    status = folder.stat()
    is_public = status.st_mode & (stat.S_ISVTX | stat.S_ISGID) == stat.S_ISVTX  # as /tmp is
    if status.st_mode & stat.S_IRWXG != stat.S_IRWXG or is_public or has_access_list(folder):
        return None
    return status.st_gid if status.st_gid in (os.getgid(), *os.getgroups()) else None


def has_access_list(path: Path) -> bool:
    """Says whether a path has a POSIX ACL. Its group bits are then the ACL's mask, and say nothing of the group."""
    with contextlib.suppress(OSError, AttributeError):  # there is none, or this is not Linux
        return bool(os.getxattr(path, "system.posix_acl_access"))
    return False


def make_shared(folder: Path) -> None:
    """Makes a folder and its parents. Each new one goes to the team of the folder that it is in."""
    if folder.is_dir():
        return
    make_shared(folder.parent)
    try:
        folder.mkdir()
    except FileExistsError:
        if not folder.is_dir():
            raise
    else:
        share(folder)


def share(path: Path) -> None:
    """Gives the team of the path's folder, if it has one, the owner's rights to it."""
    if (team := team_of(path.parent)) is not None:
        _give(path, team)


def share_tree(top: Path) -> None:
    if (team := team_of(top.parent)) is not None:
        for path in (top, *top.rglob("*")):
            _give(path, team)


def current_umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


@contextlib.contextmanager
def under_umask(mask: int) -> Iterator[None]:
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def _give(path: Path, team: int) -> None:
    with contextlib.suppress(OSError):  # it is another user's, or its file system has no modes
        if not stat.S_ISLNK(mode := path.lstat().st_mode):
            os.chown(path, -1, team)
            inherited = stat.S_ISGID if stat.S_ISDIR(mode) else 0  # what is made in it gets its group
            path.chmod(stat.S_IMODE(mode) | (mode & stat.S_IRWXU) >> 3 | inherited)
