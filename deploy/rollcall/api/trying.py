"""Tries the selected jobs' tasks before the queue, and points out what would waste a run."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollcall.api.dialogue import Dialogue
from rollcall.checks.submission import plan_jobs
from rollcall.cluster.submit.preflight import ask_runner
from rollcall.spec import UserError
from rollcall.spec.masking import Masker
from rollcall.spec.trial import TriedSource, TriedTask, Verdicts
from rollcall.sweep.job import Job
from rollcall.sweep.select import Selection
from rollcall.wording import plural

_TOGETHER = {
    "data.path": "To train one model on all, write `data: {mix: [{path: A}, {path: B}]}`.",
    "data.subset": "To train one model on all, write `data: {mix: [{path: P, subset: A}, {path: P, subset: B}]}`.",
    "reward": "To score with all at once, write `rewards: {A: 1, B: 1}`.",
    "eval.data.path": "To evaluate one model on all, name them under `eval.sets`.",
}


def try_tasks(
    root: Path, selection: Selection, rows: int, replies: Sequence[str], offline: bool, dialogue: Dialogue
) -> list[tuple[list[Job], TriedTask]]:
    planned = plan_jobs(root, selection)
    dialogue.stop_if_blocked(planned.findings)
    if not (jobs := {job.id: job for job in planned.jobs if job.spec.is_training}):
        raise UserError("No `rl` or `sft` job is selected, so there is no task to try. `rollcall plan` lists the jobs.")
    arguments = [str(rows), json.dumps(list(replies))]
    found = ask_runner("try_task", arguments, list(jobs.values()), offline, dialogue.terminal)
    tasks: list[TriedTask] = Masker(os.environ).json(found)
    for task in tasks:
        task["notes"] += [note for source in task["sources"] for note in _notes_on(source)]
        failures = (each["failure"] for source in task["sources"] for row in source["rows"] for each in row["replies"])
        task["errors"] = _distinct([*task["errors"], *list(filter(None, failures))[:1]])
        task["notes"] += dict.fromkeys(note for job_id in task["jobs"] for note in _axes_for_mixes(jobs[job_id]))
    return [([jobs[job_id] for job_id in task["jobs"]], task) for task in tasks]


def _distinct(errors: list[str]) -> list[str]:
    """Drops each error that is part of an earlier one, as the preflight's are when they are met without their place."""
    return [error for number, error in enumerate(errors) if not any(error in each for each in errors[:number])]


def _notes_on(source: TriedSource) -> Iterator[str]:
    title = source["title"]
    if source["repeats"]:
        places = "; ".join(f"{copy} repeats {first}" for copy, first in source["first_repeats"])
        yield f"{title}: {source['repeats']:,} of {plural(source['count'], 'row')} repeat an earlier one: {places}."
    rows = [{each["kind"]: each for each in row["replies"] if each["score"] is not None} for row in source["rows"]]
    if source["rewards"] and not any(each["kind"] == "right" for row in source["rows"] for each in row["replies"]):
        yield f"{title}: its rows show no right reply. Score one of your own with --reply."
    if not (rows := [row for row in rows if {"right", "empty", "wrong"} <= row.keys()]):
        return
    for kind, name in (("wrong", "a wrong one"), ("empty", "an empty reply")):
        if not any(_score(row["right"]) > _score(row[kind]) for row in rows):
            yield (
                f"{title}: {' + '.join(source['rewards'])} cannot tell the right answer from {name}: it scores no "
                f"higher in any of {plural(len(rows), 'row')}. If it wants another form, try that with --reply."
            )
            return
    for reward in source["rewards"] if len(source["rewards"]) > 1 else ():
        part = reward if reward in rows[0]["right"]["parts"] else reward.rpartition(":")[2]
        if reward != "length-penalty" and all(len({each["parts"].get(part) for each in r.values()}) == 1 for r in rows):
            yield f"{title}: {reward} gives the right answer, an empty reply and a wrong one the same score."


def _score(verdicts: Verdicts) -> float:
    return verdicts["score"] or 0.0


def _axes_for_mixes(job: Job) -> Iterator[str]:
    for key in _TOGETHER if job.gate is None else ():
        if key in job.distinction:
            yield f"`{key}` is an axis, so each job gets only one of its values. {_TOGETHER[key]}"
