"""Finds what an `rl` job starts from: its own newest checkpoint, its parent's, or none."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from typing import Protocol

from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.kept_steps import held_out_score
from rollcall.spec.lineage import Link, lineage_of, of_own_curve
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.checkpoint_files import METRICS_FILE, Checkpoint, newest_whole

log = logging.getLogger(__name__)


class _Work(Protocol):
    @property
    def steps(self) -> int: ...
    @property
    def held_out(self) -> object: ...


def find_start(spec: JobSpec, folder: RunFolder, team: Team) -> tuple[Checkpoint | None, Link | None]:
    """Returns the checkpoint to start from, and the link to the parent job if that job wrote it."""
    links = of_own_curve(lineage_of(spec))
    needed = next((link for link in reversed(links) if link.how != "extended"), None)
    lost = None
    if needed:
        way = "with --from-start" if needed.how == "continued" else "with another `from`"
        lost = (
            f"This job {needed.text}, so it cannot train from the start. Restore its checkpoints from a backup, or "
            f"submit it {way}."
        )
    # The usual advice, to move the checkpoints aside, would move the starting model too.
    anew = "Restore one from a backup, or remove them to train from the start. Then retry the job."
    start = newest_whole(folder.checkpoints, team, lost or (anew if folder.start_model.exists() else None))
    if lost and not start:
        raise UserError(f"{folder.checkpoints} has no checkpoint. {lost}")
    if not (since := [link for link in links if start and start.steps_done <= (link.step or 0)]):
        return start, None
    log.info("This job is %s.", links[-1].text)
    return start, replace(links[-1], keeps_evaluations=all(link.keeps_evaluations for link in since))


def as_inherited(start: Checkpoint, parent: Link, work: _Work) -> Checkpoint:
    """Marks a parent's checkpoint as still to be evaluated, unless it has held-out scores that this job can keep."""
    if start.steps_done > work.steps:
        raise UserError(f"this job {parent.text}, but `epochs` gives it only {work.steps} steps in all. Raise it.")
    rows = start.path / METRICS_FILE
    last_row = rows.read_text(encoding="utf-8").rstrip().rpartition("\n")[2] if rows.exists() else ""
    has_scores = parent.keeps_evaluations and held_out_score(json.loads(last_row or "{}")) is not None
    return replace(start, evaluated=has_scores or not work.held_out)


def with_start_model(spec: JobSpec, folder: RunFolder) -> JobSpec:
    """Puts the model that `from` names in the place of the entry's."""
    if any(link.how == "chained" for link in lineage_of(spec)):
        return replace(spec, model=str(folder.start_model), model_revision=None)
    return spec
