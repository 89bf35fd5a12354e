"""A folder that appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    partial = _scratch(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in partial.rglob("*"):  # a node that loses power must not keep the name without the bytes
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        if target.exists():
            shutil.rmtree(target)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(target: Path) -> None:
    shutil.rmtree(target.rename(_scratch(target)))


def _scratch(target: Path) -> Path:
    """One name for all, so that whatever a killed job left there is cleared by the next use."""
    scratch = target.with_name(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    return scratch
