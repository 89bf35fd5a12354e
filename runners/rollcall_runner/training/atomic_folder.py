"""A folder that appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollcall_runner.team import Team


@contextmanager
def atomic_folder(target: Path, team: Team) -> Iterator[Path]:
    """All ranks may write into it."""
    partial = team.on_first(lambda: _scratch(target))
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        team.barrier()
        team.on_first(lambda: _publish(partial, target))
    finally:
        if team.is_first:
            shutil.rmtree(partial, ignore_errors=True)


def remove_folder(target: Path) -> None:
    shutil.rmtree(target.rename(_scratch(target)))


def _publish(partial: Path, target: Path) -> None:
    for path in partial.rglob("*"):  # a node that loses power must not keep the name without the bytes
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    if target.exists():
        shutil.rmtree(target)
    partial.rename(target)


def _scratch(target: Path) -> Path:
    """One name for all, so that whatever a killed job left there is cleared by the next use."""
    scratch = target.with_name(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    return scratch
