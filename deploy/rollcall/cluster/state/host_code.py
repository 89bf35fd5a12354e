"""Copies today's `rollcall` to supervise a batch's jobs, whichever release their runner comes from.

It is a copy so that an upgrade cannot change it under a job that is pending.
"""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

from rollcall.cluster.host.copies import create_folder
from rollcall.cluster.state.store import Store
from rollcall.config.team import make_shared

_PACKAGE = Path(__file__).resolve().parents[2]


def host_code(store: Store) -> Path:
    """Returns the copy's folder. Its name hashes the content and the user, since another user may not read it."""
    return store.hosts / _package()[0]


def copy_host_code(store: Store) -> None:
    def write(partial: Path) -> None:
        for name, content in _package()[1].items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)

    make_shared(store.hosts)
    create_folder(host_code(store), write)


@functools.cache
def _package() -> tuple[str, dict[Path, bytes]]:
    files = {
        file.relative_to(_PACKAGE.parent): file.read_bytes()
        for file in sorted(_PACKAGE.rglob("*"))
        if "__pycache__" not in file.parts and not file.name.startswith(".") and file.is_file()
    }
    content = repr([os.getuid(), *((str(name), text) for name, text in files.items())])
    return hashlib.sha256(content.encode()).hexdigest()[:16], files
