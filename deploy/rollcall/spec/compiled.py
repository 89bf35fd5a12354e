"""Defines what the host and the runner agree on about compile caches."""

from __future__ import annotations

import os
import stat
import time
from pathlib import Path

CACHE_VARIABLES = {
    "triton": "TRITON_CACHE_DIR",
    "inductor": "TORCHINDUCTOR_CACHE_DIR",
    "tilelang": "TILELANG_CACHE_DIR",
    "vllm": "VLLM_CACHE_ROOT",
}
WORK_VARIABLE = "ROLLCALL_COMPILE_WORK"  # a folder on the node's own disk, in which each job gets one
ARCHIVES_VARIABLE = "ROLLCALL_COMPILE_ARCHIVES"  # the user's folder in the runs folder, named by the user's id
KEPT_DAYS = 14
_DAY_S = 86_400


def is_private(status: os.stat_result) -> bool:
    """Says whether this is a folder of ours that nobody else may enter. The caches hold code and pickles."""
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def is_spent(archive: Path) -> bool:
    """Says whether no job has used an archive for long, or its writer was killed."""
    return time.time() - archive.lstat().st_mtime > _DAY_S * (1 if archive.suffix == ".partial" else KEPT_DAYS)
