"""Finds the files that a caller names."""

from __future__ import annotations

import os
from pathlib import Path

from rollcall.spec import UserError


def project_path(root: Path, name: str | Path) -> str:
    """Finds a file in the current folder or the project. The path is relative to the root if it lies inside it."""
    found = [Path(os.path.abspath(folder / name)) for folder in (Path.cwd(), root)]  # noqa: PTH100 (keeps links)
    found = [path.parent.resolve() / path.name for path in found if path.is_file()]
    if not found:
        raise UserError(f"{name}: there is no such file.")
    inside = [path.relative_to(root) for path in found if path.is_relative_to(root)]
    return (inside or found)[0].as_posix()
