"""Judges gates, and queues what may now run.

Everything here is safe to call at any time, from a login or a compute node, and by several processes at once: the
ledger gives each job to one caller, and a batch keeps the first verdict that is recorded for it.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import Damaged, Record
from rollcall.cluster.host.site import Site
from rollcall.cluster.images.container import container_of
from rollcall.cluster.node.task import run_import_job
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.entries import Claim
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.outcomes import read_attempt, read_result
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit import executors, local_queue
from rollcall.cluster.submit.resources import import_options, judge_options
from rollcall.cluster.submit.retrying import retry
from rollcall.cluster.submit.submission import Submission, withdraw
from rollcall.spec import JobSpec, UserError
from rollcall.sweep.outdated import Present, why_outdated

if TYPE_CHECKING:
    from rollcall.evidence.verdict import GateReport


@dataclass
class Outcome:
    sweep: str
    queued: list[tuple[Batch, str | None]] = field(default_factory=list)  # with its Slurm id
    refused: list[tuple[Batch, str]] = field(default_factory=list)  # with the reason
    blocked: list[tuple[Batch, str]] = field(default_factory=list)  # by a gate, with its verdict
    left_out: list[str] = field(default_factory=list)  # why some stored jobs cannot be queued again


def advance(ledger: Ledger, jobs: list[JobInfo]) -> Outcome:
    """Moves this user's submitted jobs on, from what is stored of them. With nothing to do, it writes nothing.

    It queues the jobs that Slurm refused or never got, and the blocked jobs whose gate passes by now. Then it judges
    the gates that pending jobs wait for. Jobs that failed, were lost or were cancelled are left to `retry`.
    """
    ledger.read_on()
    own: dict[Claim, list[JobState]] = {}
    for state in job_states(ledger, [job for job in jobs if job.id in ledger.claims]):
        if (claim := ledger.claims[state.job.id][0]).uid == os.getuid():
            own.setdefault(claim, []).append(state)
    due = {state.job.id for claim, states in own.items() for state in _due(ledger, claim, states)}
    submission, problems = retry(ledger, jobs, ledger.store.project, wanted=("unsubmitted", "blocked"), among=due)
    outcome = queue_missing(submission) if submission.batches else Outcome(ledger.last_sweep)
    outcome.left_out = problems
    for claim, states in own.items():
        if any(state.state == "pending" for state in states) and (gate := _gate_of(claim)):
            settle_gate(ledger, claim.folder, gate)
    return outcome


def queue_missing(submission: Submission) -> Outcome:
    """Claims the submission's missing jobs, and hands each batch to its executor unless its gate has failed."""
    claimed = submission.claim()
    handover = _Handover(submission.ledger, submission.site)
    try:
        while claimed:
            handover.hand_over(*claimed[0])
            claimed.pop(0)
    finally:
        for folder, batch in claimed:
            withdraw(folder, batch.runner.executor)
    return handover.outcome


def settle_gate(ledger: Ledger, folder: BatchFolder, gate: Gate) -> list[JobState]:
    """Records the verdict for the batch that waits for `gate`, or returns the jobs that must end first."""
    if folder.verdict():
        return []
    if gate.skipped_by:
        folder.record_verdict({"verdict": "skipped", "reason": f"{gate.skipped_by} gave --skip-gate"})
        return []
    if not (awaited := _unfinished(ledger, gate)):
        folder.record_verdict(judge(folder.store, gate))
    return awaited


def judge(store: Store, gate: Gate, show: Callable[[GateReport], None] = lambda report: None) -> Record:
    """Returns the gate's `verdict` and `reason`.

    A scenario without a `gate` passes if all of its jobs have succeeded.
    """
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


def run_judge_job(batch_path: str) -> None:
    """Judges a batch's gate in a small Slurm job, on whose exit status the batch depends."""
    folder = BatchFolder(Path(batch_path))
    gate = folder.read().after
    assert gate
    if settle_gate(Ledger(folder.store), folder, gate):  # retried since, under Slurm ids that this job does not await
        slurm.ask("scontrol", "requeue", slurm.own_id())
        sys.exit("The gate's jobs have not all ended. Slurm starts this job again in some minutes.")
    if verdict := folder.verdict():
        print(f"{gate.name}: {verdict['verdict']}: {verdict['reason']}")
    if not folder.may_start():
        sys.exit(1)


def run_local_batch(folder: BatchFolder) -> None:
    """Waits for a local batch's gate, and then runs its jobs. `python -m rollcall.cluster.advance BATCH` calls it."""
    if not folder.confirm(None):
        return
    batch = folder.read()
    if batch.after:
        ledger = Ledger(folder.store)
        while folder.path.exists() and len(folder.cancelled()) < len(batch.specs):
            ledger.read_on()
            if not settle_gate(ledger, folder, batch.after):
                break
            time.sleep(1)
    if not batch.after or folder.may_start():
        local_queue.serve(folder, batch)


def _unfinished(ledger: Ledger, gate: Gate) -> list[JobState]:
    states = job_states(ledger, [ledger.jobs[job_id] for job_id in gate.jobs if job_id in ledger.jobs])
    return [state for state in states if state.active]


def _gate_of(claim: Claim) -> Gate | None:
    with suppress(Damaged):  # one damaged batch must not hold the others back
        return claim.folder.read().after if claim.after else None
    return None


def _due(ledger: Ledger, claim: Claim, states: list[JobState]) -> list[JobState]:
    """Returns the jobs of one batch that `advance` should queue."""
    blocked = [state for state in states if state.state == "blocked"]
    gate = _gate_of(claim) if blocked else None
    passes = gate and judge(ledger.store, gate)["verdict"] == "pass"
    return [state for state in states if state.state == "unsubmitted"] + (blocked if passes else [])


class _Handover:
    """Hands claimed batches to their executors. Batches that lack the same images share one import job."""

    def __init__(self, ledger: Ledger, site: Site) -> None:
        self._ledger, self._site = ledger, site
        self._imports: dict[tuple[str, ...], str] = {}
        self.outcome = Outcome(ledger.last_sweep)

    def hand_over(self, folder: BatchFolder, batch: Batch) -> None:
        outcome, slurm_id = self.outcome, None
        try:
            awaited = settle_gate(self._ledger, folder, batch.after) if batch.after else []
            if (verdict := folder.verdict()) and not folder.may_start():
                folder.void()
                outcome.blocked.append((batch, f"{verdict['verdict']}: {verdict['reason']}"))
                return
            if batch.runner.executor == "slurm":
                judge = self._judge_job(folder, batch, awaited) if awaited else None
                slurm_id = executors.queue_jobs(folder, batch, self._import_job(folder, batch), judge)
            else:
                executors.start_detached(folder, __name__)
        except UserError as error:
            if withdraw(folder, batch.runner.executor):
                outcome.refused.append((batch, str(error)))
                return
        if folder.confirm(slurm_id):
            outcome.queued.append((batch, slurm_id))
        else:
            withdraw(folder, batch.runner.executor)
            outcome.refused.append((batch, "This submission stalled, and another has taken its jobs over."))

    def _judge_job(self, folder: BatchFolder, batch: Batch, awaited: list[JobState]) -> str:
        options = judge_options(batch) | {"job-name": slurm.judge_name(folder.name)}
        if arrays := sorted({state.slurm_id.partition("_")[0] for state in awaited if state.slurm_id}):
            options["dependency"] = ":".join(["afterany", *arrays])
        try:
            return executors.queue_call(folder, folder.judge, options, run_judge_job)
        except slurm.SlurmError:
            if batch.runner.import_partition or not batch.gpus:
                raise
            options["gres"] = f"{batch.runner.gres}:1"  # many sites refuse a job without a GPU
            return executors.queue_call(folder, folder.judge, options, run_judge_job)

    def _import_job(self, folder: BatchFolder, batch: Batch) -> str | None:
        """Queues a job without GPUs that prepares the images, if the site has a place for one. Returns its id."""
        if not batch.runner.import_partition:
            return None
        containers = [container_of(folder.store, batch, image) for image in batch.images]
        missing = tuple(sorted(str(container.overlay) for container in containers if not container.is_ready))
        if missing and missing not in self._imports:
            options = import_options(batch.runner, self._site) | {"job-name": f"import-{slurm.job_name(folder.name)}"}
            self._imports[missing] = executors.queue_call(folder, folder.path / "import", options, run_import_job)
        return self._imports.get(missing)


if __name__ == "__main__":
    run_local_batch(BatchFolder(Path(sys.argv[1])))
