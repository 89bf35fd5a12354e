"""`after`: which jobs a gate covers, and its verdict. In Slurm, a small job of its own judges it."""

from __future__ import annotations

import dataclasses
import glob
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import Record
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.outcomes import read_attempt, read_result
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.state.store import Store
from rollcall.config.project import Project
from rollcall.registry.resolved import Resolved
from rollcall.spec import JobSpec, UserError
from rollcall.sweep.job import Job, build_jobs
from rollcall.sweep.outdated import Present, why_outdated
from rollcall.sweep.select import Selection, select

if TYPE_CHECKING:
    from rollcall.evidence.verdict import GateReport

_JUDGE_MINUTES = 10
_BILLING = ("account", "wckey")
_PLACEMENT = ("partition", "qos", "reservation")


class Gates:
    """The gates that the selected jobs belong to or wait for. Each covers its whole scenario, whatever is selected."""

    def __init__(
        self, project: Project, selection: Selection, resolved: Resolved, jobs: list[Job], skipped_by: str | None
    ) -> None:
        keys = {job.spec.key for job in jobs if job.gate or job.after}
        whole = jobs
        if keys and (selection.where or selection.changed):
            entries = dataclasses.replace(selection, keys=[*map(glob.escape, keys)], where=(), changed=False)
            whole = build_jobs(project, select(project, entries), resolved)
        self.jobs = [job for job in whole if job.spec.key in keys]
        scenarios: dict[tuple[str, str], list[Job]] = {}
        for job in self.jobs:
            scenarios.setdefault(_scenario(job), []).append(job)
        self._gates = {
            place: Gate(place[1], its[0].gate, list(dict.fromkeys(job.id for job in its)), skipped_by)
            for place, its in scenarios.items()
        }
        self.of_selected = [self._gates[place] for place in dict.fromkeys(_scenario(job) for job in jobs if job.gate)]

    def awaited_by(self, job: Job) -> Gate | None:
        return self._gates[job.spec.key, job.after] if job.after else None

    def scenario_of(self, job: Job) -> tuple[str, str] | None:
        """Only in an entry that has gates, whose scenarios must not share an array."""
        return place if (place := _scenario(job)) in self._gates else None


def unfinished(ledger: Ledger, gate: Gate) -> list[JobState]:
    states = job_states(ledger, [ledger.jobs[job_id] for job_id in gate.jobs if job_id in ledger.jobs])
    return [state for state in states if state.active]


def judge(store: Store, gate: Gate, show: Callable[[GateReport], None] = lambda report: None) -> Record:
    """Its `verdict` and `reason`. A scenario that has no `gate` passes when all of its jobs have succeeded."""
    from rollcall.evidence.gates import judge_gate  # not on top: its libraries take longer than a submission

    folders = [store.run(job_id) for job_id in gate.jobs]
    if missing := [folder.root.name for folder in folders if not folder.result.exists()]:
        reason = f"no result from {len(missing)} of its {len(folders)} jobs, such as {missing[0]}"
        return {"verdict": "inconclusive", "reason": reason}
    try:
        results = {folder.root.name: read_result(folder.root, read_attempt(folder.root)) for folder in folders}
        present = Present(store.project) if store.project else None
        for folder in folders:
            if why := why_outdated(JobSpec.read(folder.spec), folder, present):
                return {"verdict": "inconclusive", "reason": f"{folder.root.name} is outdated: {why}"}
        report = judge_gate(gate.rule, [folder.root for folder in folders]) if gate.rule else None
    except UserError as error:  # a damaged file holds back only the jobs that wait for this gate
        return {"verdict": "inconclusive", "reason": str(error)}
    if report:
        show(report)
        return {"verdict": report.verdict, "reason": report.reason, "report": report.to_json()}
    if failed := [name for name, result in results.items() if not (result and result.succeeded)]:
        return {"verdict": "fail", "reason": f"{len(failed)} of its {len(folders)} jobs failed, such as {failed[0]}"}
    return {"verdict": "pass", "reason": "all of its jobs succeeded"}


def judge_options(batch: Batch) -> dict[str, Any]:
    """One CPU for some minutes, where the runner's jobs without GPUs go."""
    elsewhere = batch.runner.import_partition
    kept = _BILLING if elsewhere else _BILLING + _PLACEMENT
    options = {name: value for name, value in batch.sbatch.items() if name in kept}
    options |= {"partition": elsewhere} if elsewhere else {}
    options |= {"mem": "1024M"} if "mem" in batch.sbatch else {}
    return options | {"cpus-per-task": 1, "time": min(_JUDGE_MINUTES, batch.minutes), "requeue": True}


def run_judge_job(batch_path: str) -> None:
    """Its exit status is what the batch depends on."""
    folder = BatchFolder(Path(batch_path))
    gate = folder.read().after
    assert gate
    if unfinished(Ledger(folder.store), gate):  # retried since, under Slurm ids that this job does not depend on
        slurm.ask("scontrol", "requeue", slurm.own_id())
        sys.exit("The gate's jobs have not all ended. Slurm starts this job again in some minutes.")
    verdict = folder.record_verdict(judge(folder.store, gate))
    print(f"{gate.name}: {verdict['verdict']}: {verdict['reason']}")
    if not folder.may_start():
        sys.exit(1)


def _scenario(job: Job) -> tuple[str, str]:
    return job.spec.key, job.spec.name or job.spec.origin
