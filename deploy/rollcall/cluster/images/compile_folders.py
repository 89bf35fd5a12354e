"""Makes the folders for a job's compile caches, which no other user may write to."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.config.team import make_shared
from rollcall.spec.compiled import ARCHIVES_VARIABLE, CACHE_VARIABLES, WORK_VARIABLE, is_private


def compile_folders(store: Store, runner: Runner, image: str) -> dict[str, Path]:
    """Returns the folders by their variables. The libraries' own break when nodes share them over NFS."""
    top = Path(tempfile.gettempdir(), f"rollcall-compiled-{os.getuid()}-{os.uname().nodename}")
    if not _make_private(top):
        top = Path(tempfile.mkdtemp(prefix="rollcall-compiled-"))
    # On one machine the caches in the home folder last. Inductor's is in /tmp, under a name that anyone can take.
    names = CACHE_VARIABLES if runner.executor == "slurm" else ["inductor"]
    folders = {CACHE_VARIABLES[name]: top / image / name for name in names}
    has_own = any(os.environ.get(CACHE_VARIABLES[name]) for name in ("triton", "vllm"))
    if runner.executor == "slurm" and not has_own and _make_private(store.own_compiled):
        folders |= {WORK_VARIABLE: top / "jobs", ARCHIVES_VARIABLE: store.own_compiled}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    return folders


def _make_private(folder: Path) -> bool:
    """Empties a folder of ours that has been opened to others, as by `chmod -R`, since they could have added code."""
    with contextlib.suppress(OSError):
        make_shared(folder.parent)
        if folder.exists() and (status := folder.lstat()).st_uid == os.getuid() and not is_private(status):
            shutil.rmtree(folder)
        folder.mkdir(mode=0o700, exist_ok=True)
        return is_private(folder.lstat())
    return False
