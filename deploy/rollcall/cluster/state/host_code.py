"""Copies today's `rollcall` to supervise a batch's jobs, whichever release their runner comes from.

It is a copy so that an upgrade cannot change it under a job that is pending.
"""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

from rollcall.cluster.state.store import Store
from rollcall.config.team import make_shared
from rollcall.spec import staged

_PACKAGE = Path(__file__).resolve().parents[2]


def host_code(store: Store) -> Path:
    """Returns the copy's folder. Its name hashes the content and the user, since another user may not read it."""
    return store.batches.with_name("hosts") / _package()[0]


def copy_host_code(store: Store) -> None:
    root = host_code(store)
    if root.exists():
        return
    make_shared(root.parent)
    try:
        with staged(root) as partial:
            for name, content in _package()[1].items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
    except OSError:
        if not root.exists():  # otherwise another shell has just made the same copy
            raise


@functools.cache
def _package() -> tuple[str, dict[Path, bytes]]:
    files = {
        file.relative_to(_PACKAGE.parent): file.read_bytes()
        for file in sorted(_PACKAGE.rglob("*"))
        if "__pycache__" not in file.parts and not file.name.startswith(".") and file.is_file()
    }
    content = repr([os.getuid(), *((str(name), text) for name, text in files.items())])
    return hashlib.sha256(content.encode()).hexdigest()[:16], files
