"""Users of one group, by numeric ids alone, whose commands root starts through setpriv."""

import os
import shutil
import stat
import sys
from pathlib import Path

from tests.support.guest import REPOSITORY, in_guest

TEAM = 61000
_NEEDED = (Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), REPOSITORY.resolve())


def why_no_users():
    if os.getuid():
        return "needs root, to take other user ids"
    return (
        "needs bubblewrap, since only root can reach this Python" if _closed() and not shutil.which("bwrap") else None
    )


def give_to_team(folder, mode=0o2775):
    """Does what docs/teams.md says. Files get the same rights to read and write."""
    for path in (folder, *folder.rglob("*")):
        os.chown(path, -1, TEAM)
        path.chmod(mode if path.is_dir() else mode & 0o666)


class User:
    """Its primary group is its own unless `gid` says otherwise. `top` gets its home folder."""

    def __init__(self, uid, top, umask=0o022, groups=(TEAM,), gid=None):
        self.uid, self.home = uid, top / f"home-{uid}"
        self.home.mkdir(mode=0o700, exist_ok=True)
        os.chown(self.home, uid, uid)
        self.environment = {"HOME": str(self.home), "TMPDIR": str(self.home), "XDG_CACHE_HOME": str(self.home)}
        ids = [f"--reuid={uid}", f"--regid={gid or uid}", f"--groups={','.join(map(str, groups or [uid]))}"]
        self.prefix = [*_way_to_python(), "setpriv", *ids, "sh", "-c", f'umask {umask:03o} && exec "$@"', "sh"]


def _closed():
    return {up for path in _NEEDED for up in path.parents if not up.stat().st_mode & stat.S_IXOTH}


def _way_to_python():
    """Python may lie in root's home. On the host, that stays closed: only the command's own view of it is changed."""
    if in_guest():  # whose changes are in its own memory
        for folder in _closed():
            folder.chmod(folder.stat().st_mode | stat.S_IXOTH)
    if not (closed := _closed()):
        return []
    words = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    words += [word for folder in sorted(closed) for word in ("--perms", "0755", "--tmpfs", folder)]
    for path in (path for path in _NEEDED if not closed.isdisjoint(path.parents)):
        words += [word for up in reversed(path.parents[:-1]) for word in ("--perms", "0755", "--dir", up)]
        words += ["--ro-bind", path, path]
    return list(map(str, words))
