"""Picks the umask for the runner and its libraries, whose files Rollcall cannot share one by one."""

from __future__ import annotations

import contextlib
import grp
import os
import stat
from pathlib import Path

from rollcall.config.team import current_umask, team_of
from rollcall.config.users import user_name
from rollcall.spec.hub_cache import hf_home


def team_umask(*folders: Path) -> int:
    """Returns the umask, less its ban on the group's writing if a team shares HF_HOME or one of the folders.

    Nothing becomes readable by that. The ban stays where the user's own caches would be opened to another group.
    """
    mask, teams = current_umask(), {team_of(folder) for folder in (*folders, hf_home())} - {None}
    if not teams or mask & stat.S_IRGRP:
        return mask
    own_places = (Path(os.path.expanduser("~")), hf_home())  # noqa: PTH111 (never raises)
    is_safe = os.getgid() in teams or _has_own_group() or all(map(_admits_no_stranger, own_places))
    return mask & ~stat.S_IWGRP if is_safe else mask


def _has_own_group() -> bool:
    with contextlib.suppress(KeyError):
        return grp.getgrgid(os.getgid()).gr_name == user_name()
    return os.getgid() == os.getuid()


def _admits_no_stranger(folder: Path) -> bool:
    modes = (each.stat().st_mode for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    return team_of(folder) is not None or any(not mode & (stat.S_IXGRP | stat.S_IXOTH) for mode in modes)
