"""Lists a job's checkpoint folders, each of which is named after the steps that were done."""

from __future__ import annotations

from pathlib import Path


def saved_folders(folder: Path) -> list[Path]:
    """Lists the checkpoints in a folder, oldest first."""
    try:
        found = [path for path in folder.iterdir() if path.name.startswith("step-") and path.name[5:].isdecimal()]
    except FileNotFoundError:
        return []
    return sorted(found, key=steps_of)


def steps_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
