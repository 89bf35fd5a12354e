"""A batch is a set of jobs with equal resources that are queued together, as one Slurm array or one local queue."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rollcall.config.runner import Runner
from rollcall.spec import JobSpec


@dataclass(frozen=True)
class Gate:
    name: str  # of its scenario
    rule: dict[str, Any] | None  # the scenario's `gate`
    jobs: list[str]
    skipped_by: str | None = None  # the user who gave --skip-gate
    is_race: bool = False  # its scenario has a `halving`, so that only the winner need finish
    gives: Literal["", "model", "checkpoint"] = ""  # what the waiting jobs begin with, so that it cannot be skipped

    def with_jobs(self, replacements: Mapping[str, str]) -> Gate:
        return dataclasses.replace(self, jobs=[replacements.get(job_id, job_id) for job_id in self.jobs])


@dataclass(frozen=True)
class Batch:
    """Holds all that its jobs need when they start, whatever has happened to the project since."""

    runner: Runner
    minutes: int
    specs: list[JobSpec]
    images: dict[str, str]  # an entry's image → the reference that is imported
    project: str
    snapshot: str
    sbatch: dict[str, Any]  # options by their long names; empty for a local runner
    after: Gate | None = None
    title: str = ""  # what its name in Slurm begins with
    pauses: bool = False  # its jobs are arms of a halving
    budget: str | None = None  # the name of the budget that its requeues are booked with

    @property
    def gpus(self) -> int:
        return self.specs[0].gpus

    @property
    def gpu_hours(self) -> float:
        return len(self.specs) * self.gpus * self.minutes / 60

    def only(self, job_ids: set[str]) -> Batch:
        return dataclasses.replace(self, specs=[spec for spec in self.specs if spec.id in job_ids])
