"""Lists jobs with what they cost, what a change does to them, and which of them are done."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rollcall.api.dialogue import Blocked
from rollcall.checks.submission import plan_jobs
from rollcall.config.paths import runs_dir
from rollcall.sweep.job import Job
from rollcall.sweep.select import Selection

if TYPE_CHECKING:
    from rollcall.checks.comparison import Comparison


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    comparison: Comparison | None  # with --base or --changed
    done: set[str]  # the ids of the jobs that have a result, under this id or another
    repeats: dict[str, str]  # the ids of those that would repeat a finished job, and what has changed since

    def hours_left(self, jobs: list[Job]) -> float:
        """Sums the GPU-hours of the jobs that are not done. A job that several rows give counts once."""
        return sum({job.id: job.gpu_hours for job in jobs if job.id not in self.done}.values())


def make_plan(root: Path, selection: Selection, base: str | None = None, online: bool = False) -> Plan:
    """Plans the selected jobs, compares them with the base, and finds those that are done."""
    planned = plan_jobs(root, selection, base, online)
    if planned.blocked:
        raise Blocked(planned.findings)
    comparison, results = None, {}
    # The imports are late, so that a plain plan loads neither git's nor the ledger's code.
    if planned.context.base:
        from rollcall.checks.comparison import compare_with_base

        comparison = compare_with_base(planned.context, selection, planned.jobs)
    if planned.jobs and runs_dir(root).is_dir():
        from rollcall.cluster.reuse.finished import finished_work

        results = finished_work(planned.project, planned.jobs)
    repeats = {job_id: why for job_id, why in results.items() if why}
    return Plan(planned.jobs, comparison, results.keys() - repeats.keys(), repeats)
