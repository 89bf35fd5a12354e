"""Copies files and folders that several processes may want at the same moment."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from rollcall.spec import staged


def create_folder(target: Path, build: Callable[[Path], object]) -> None:
    """Has `build` make the folder at a temporary path, unless `target` exists. Racing callers must build the same."""
    try:
        if not target.exists():
            with staged(target) as partial:
                build(partial)
    except OSError:
        if not target.exists():  # otherwise another process has just made it
            raise


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # older BeeGFS links only within a folder, and Linux not to another user's file
        shutil.copy2(source, target)
