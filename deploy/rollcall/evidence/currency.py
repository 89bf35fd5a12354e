"""Marks the runs whose results are outdated, so that no report or comparison passes them off as current."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from rollcall.evidence.run import Run
from rollcall.sweep.outdated import Present, why_outdated


def mark_outdated(runs: Iterable[Run], project: Path, runs_folder: Path, across_code: bool = False) -> None:
    """Notes on each run why it is outdated, if it is.

    A run from elsewhere has other inputs than this project, so only corrected faults can be known of it.
    """
    present, own = Present(project, across_code), runs_folder.resolve()
    for run in runs:
        is_own = run.folder.root.parent.resolve() == own
        run.outdated = why_outdated(run.spec, run.folder, present if is_own else None) or ""
