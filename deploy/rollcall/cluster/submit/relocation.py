"""Rewrites a stored batch's paths after its runs folder or its project has moved."""

from __future__ import annotations

import dataclasses
import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollcall.cluster.host.copies import create_folder, link_or_copy
from rollcall.cluster.host.records import Damaged
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.store import Store
from rollcall.spec import JobSpec

Moves = Mapping[str, str]  # old folder → new folder


def relocated(batch: Batch, store: Store, project: Path) -> Batch:
    """Returns the batch with today's paths. `project` replaces its own if that is gone, or was copied with the runs."""
    old_runs, old_project = Path(batch.snapshot).parents[2], Path(batch.project)
    snapshot = store.snapshots / Path(batch.snapshot).name
    if not snapshot.is_dir():
        raise Damaged(f"{snapshot} is gone. `rollcall submit --rerun-failed` takes a new one, and its jobs resume.")
    moves = {str(old_runs): str(store.root)} if old_runs != store.root else {}
    went_along = bool(moves) and old_runs.is_relative_to(old_project) and store.root.is_relative_to(project)
    if old_project != project and (went_along or not old_project.exists()):
        moves[str(old_project)] = str(project)
        moves[batch.snapshot] = str(_relinked(snapshot, moves))
    if not moves:
        return batch
    specs = [JobSpec(**_moved(vars(spec), moves)) for spec in batch.specs]
    return dataclasses.replace(
        batch, specs=specs, **_moved({"project": batch.project, "snapshot": batch.snapshot}, moves)
    )


def _moved(value: Any, moves: Moves) -> Any:
    if isinstance(value, dict):
        return {_moved(key, moves): _moved(item, moves) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, moves) for item in value]
    if isinstance(value, str) and (olds := [old for old in moves if f"{value}/".startswith(f"{old}/")]):
        old = max(olds, key=len)
        return moves[old] + value[len(old) :]
    return value


def _relinked(snapshot: Path, moves: Moves) -> Path:
    """Copies a snapshot with its links to the project updated. The copy shares the original's files."""

    def write(partial: Path) -> None:
        shutil.copytree(snapshot, partial, symlinks=True, copy_function=link_or_copy)
        for link in [path for path in partial.rglob("*") if path.is_symlink()]:
            target = _moved(str(link.readlink()), moves)
            link.unlink()
            link.symlink_to(target)

    copy = snapshot.with_name(hashlib.sha256(repr([snapshot.name, moves]).encode()).hexdigest()[:16])
    create_folder(copy, write)
    return copy
