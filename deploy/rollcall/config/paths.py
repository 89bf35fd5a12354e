"""Says where a project keeps its files."""

from __future__ import annotations

import os
from pathlib import Path

CONFIG_DIRS = ("configs", ".github/configs")
CHANGELOG = "perf-changelog.yaml"
IMAGE_LOCK = "images/lock.json"


def find_root(start: Path) -> Path:
    """Returns the nearest folder at or above `start` that holds a master file; `start` if there is none."""
    for folder in (start, *start.parents):
        if folder.name != ".github" and any(any((folder / name).glob("*-master.y*ml")) for name in CONFIG_DIRS):
            return folder
    return start


def runs_dir(root: Path) -> Path:
    moved = os.environ.get("ROLLCALL_RUNS")
    return Path(moved).expanduser().absolute() if moved else root / "runs"


def further_runners() -> str | None:
    """Returns the path of a runners file outside the project, whose runners win."""
    named = os.environ.get("ROLLCALL_RUNNERS")
    return str(Path(os.path.expanduser(named)).absolute()) if named else None  # noqa: PTH111 (never raises)


def nearest_existing(path: Path) -> Path:
    """Returns the path if it exists, and otherwise the nearest folder above it that does."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.access(each, os.F_OK))


def kit_dir() -> Path:
    """Finds the launchers, overlay requirements and starter configs: in the wheel, or at a checkout's root."""
    package = Path(__file__).parent.parent
    return package / "kit" if (package / "kit").is_dir() else package.parent.parent
