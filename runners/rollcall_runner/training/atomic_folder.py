"""Writes a folder in a run's `checkpoints` that appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollcall.spec import RunFolder
from rollcall.spec.claims import require_claim
from rollcall_runner.runtime.team import Team


@contextmanager
def atomic_folder(target: Path, team: Team) -> Iterator[Path]:
    """Yields a hidden folder that all ranks may write into, and then renames it to `target`."""
    partial = team.on_first(lambda: _begin(target))
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        team.barrier()
        team.on_first(lambda: _publish(partial, target))
    finally:
        if team.is_first:
            shutil.rmtree(partial, ignore_errors=True)


def remove_folder(target: Path) -> None:
    """Removes a folder. On NFS an open file cannot go, so the next folder's writer tries again."""
    run, hidden = RunFolder(target.parent.parent), _scratch(target)
    hidden.mkdir()  # before the check, so that a newer attempt removes it, and a late rename fails
    try:
        require_claim(run)
        target.rename(hidden / target.name)
    except FileNotFoundError:
        require_claim(run)
        raise
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _begin(target: Path) -> Path:
    _require_claim(target)
    for left in target.parent.glob("*.partial"):  # by a killed job
        shutil.rmtree(left, ignore_errors=True)
    return _scratch(target)


def _publish(partial: Path, target: Path) -> None:
    for path in partial.rglob("*"):  # a node that loses power must not keep the name without the bytes
        _sync(path)
    if target.exists():
        remove_folder(target)
    _require_claim(target)
    partial.rename(target)
    _sync(target.parent)  # nor the removal of an older folder without this one's name


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _scratch(target: Path) -> Path:
    """Returns a unique hidden name, so that an attempt that has lost its claim touches nothing of the newer one's."""
    return target.with_name(f".{os.urandom(4).hex()}.partial")


def _require_claim(target: Path) -> None:
    require_claim(RunFolder(target.parent.parent))
