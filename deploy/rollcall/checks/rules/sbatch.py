"""A runner's `sbatch` leaves Rollcall's own options alone."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, Problem

SEVERITY = BLOCKING
WHY = "Rollcall finds, signals and requeues its jobs by the options that it sets."

_INSTEAD = {
    "time": " Give the runner's `time-limit-minutes`, or a scenario's `time-limit`.",
    "nodes": " A job's `gpus` and the entry's `multinode` decide its nodes.",
    "array": " `max-parallel` limits how many jobs run at once.",
    "export": " Give the runner's `env` or `variables`.",
}


def check(context: Context) -> Iterator[Problem]:
    project = context.project
    used = {entry.runner for entry in context.entries}
    for name, runner in project.runners.items():
        for key, cause in runner.sbatch_faults() if name in used or not context.submitting else ():
            document = [file for file in project.runners_files if name in file.sound_items("runners")][-1].document
            place = document.key_place(document.value["runners"][name]["sbatch"], key)
            yield Problem(place, cause, f"Remove it from `sbatch`.{_INSTEAD.get(key, '')}")
