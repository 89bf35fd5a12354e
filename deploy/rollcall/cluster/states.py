"""What has become of jobs, from one scheduler query and their run folders.

The order of the reads matters. Receipts come before the queue, and the queue before the last look at a run folder,
so a job that is handed over or that finishes meanwhile is never taken for lost.
"""

from __future__ import annotations

import functools
import os
import shutil
import time
from dataclasses import dataclass

from rollcall.cluster import slurm
from rollcall.cluster.failures import Failure, failure, of_vanished_job
from rollcall.cluster.ledger import Claim, JobInfo, Ledger
from rollcall.cluster.processes import host_name, is_alive, running_arguments
from rollcall.cluster.records import Record, names_in, read_record
from rollcall.cluster.store import ATTEMPT_FILE, Store
from rollcall.cluster.tails import last_metrics, tail
from rollcall.spec import JobResult

STATES = ("running", "pending", "failed", "lost", "blocked", "unsubmitted", "cancelled", "succeeded")
_FULL_BYTES = 2**20
_SUBMITTING_S = 300  # how long a submitter on another host is taken to be alive


@dataclass(slots=True)
class JobState:
    job: JobInfo
    state: str
    step: int = 0  # steps done
    reward: float | None = None
    time_left: str | None = None
    reason: str | None = None  # why it waits, or what it is doing
    slurm_id: str | None = None
    failure: Failure | None = None
    orphan: Claim | None = None  # its batch, if the submitter died before any receipt was written
    gate_skipped_by: str | None = None

    @property
    def active(self) -> bool:
        return self.state in ("pending", "running")


def job_states(ledger: Ledger, jobs: list[JobInfo]) -> list[JobState]:
    store = ledger.store
    started = set(names_in(store.root))
    found: dict[str, JobState] = {}
    unsettled = []
    for job in jobs:
        claim, index = ledger.claims.get(job.id, (None, 0))
        if claim is None:
            found[job.id] = _unclaimed(store, job) if job.id in started else JobState(job, "unsubmitted")
        elif job.id in started and (state := _settled(store, job, _attempt(store, job, claim))):
            found[job.id] = state
        else:
            unsettled.append((job, claim, index))
    views = _look_at({claim for _, claim, _ in unsettled})
    for job, claim, index in unsettled:
        found[job.id] = _state(store, job, views[claim], index, job.id in started)
    for job in jobs:
        if job.id in ledger.claims:
            found[job.id].gate_skipped_by = ledger.claims[job.id][0].gate_skipped_by
    return [found[job.id] for job in jobs]


class _BatchView:
    def __init__(self, claim: Claim, arguments: set[str]) -> None:
        self.claim = claim
        self.name = slurm.job_name(claim.folder.name)
        self.queue: dict[tuple[str, int], slurm.Queued] = {}
        submitter_alive = is_alive(claim.submitter)
        if submitter_alive is None:
            submitter_alive = time.time() - claim.created < _SUBMITTING_S
        # An sbatch or a local queue lives on when its submitter is killed.
        script = f"{claim.folder.path}/.submission_file"
        self.in_use = str(claim.folder.path) in arguments or any(word.startswith(script) for word in arguments)
        self.receipt = claim.folder.receipt()
        self.void = bool(self.receipt and self.receipt["void"])
        self.submitting = self.receipt is None and (submitter_alive or self.in_use)
        self.cancelled = claim.folder.cancelled()
        self.gate_wait = f"waiting for {claim.after}" if claim.after and not claim.folder.verdict() else None

    @functools.cached_property
    def blockage(self) -> Failure | None:
        """Why the gate has stopped the batch. Ask only once its jobs have left the queue."""
        folder, name = self.claim.folder, self.claim.after
        if not name or folder.may_start():
            return None
        if verdict := folder.verdict():
            return failure("gate", f"The gate of {name} did not pass ({verdict['verdict']}): {verdict['reason']}")
        log = tail(folder.judge / "0.log")
        return failure("gate", f"The job that judges the gate of {name} ended without a verdict.", log) if log else None

    def holds_local_jobs(self) -> bool:
        if self.claim.executor != "local" or self.receipt is None:
            return False
        return self.in_use or self.receipt["host"] != host_name()  # another host's processes cannot be seen


def _look_at(claims: set[Claim]) -> dict[Claim, _BatchView]:
    unproven = any(claim.executor == "local" or claim.folder.receipt() is None for claim in claims)
    views = _views(claims, running_arguments() if unproven else set())
    # A process may have begun between the look at /proc and the look at its submitter or its receipt.
    doubted = {c for c, view in views.items() if not view.in_use and (c.executor == "local" or view.receipt is None)}
    if doubted:
        views |= _views(doubted, running_arguments())
    on_slurm = [view for claim, view in views.items() if claim.executor == "slurm" and not view.void]
    if on_slurm:
        queue = slurm.queue(view.claim.uid for view in on_slurm)
        for view in on_slurm:
            view.queue = queue
    return views


def _views(claims: set[Claim], arguments: set[str]) -> dict[Claim, _BatchView]:
    return {claim: _BatchView(claim, arguments) for claim in claims}


def _state(store: Store, job: JobInfo, view: _BatchView, index: int, started: bool) -> JobState:
    if view.void:
        if job.id in view.cancelled:
            return JobState(job, "cancelled")
        return JobState(job, "blocked" if view.blockage else "unsubmitted", failure=view.blockage)
    queued = view.queue.get((view.name, index))
    if queued and not queued.ended:
        waiting = queued.state.startswith(("PENDING", "REQUEUE", "RESV_DEL_HOLD", "SPECIAL_EXIT"))
        if waiting:
            why = view.gate_wait if view.gate_wait and queued.reason in ("Dependency", "None") else queued.reason
            state = JobState(job, "pending", reason=why, slurm_id=queued.slurm_id)
        else:
            stage = _attempt(store, job, view.claim).get("stage") if started else None
            reason = stage if queued.state == "RUNNING" else queued.state.lower()
            state = JobState(job, "running", time_left=queued.time_left, reason=reason, slurm_id=queued.slurm_id)
        return _with_progress(store, state) if started else state
    if view.submitting and not queued:
        return JobState(job, "pending", reason="being submitted")
    if view.holds_local_jobs() and (local := _local_state(store, job, view)):
        return _with_progress(store, local)
    return _ended_state(store, job, view, index, queued)


def _local_state(store: Store, job: JobInfo, view: _BatchView) -> JobState | None:
    attempt = _attempt(store, job, view.claim)
    cancelled = job.id in view.cancelled
    if not attempt or attempt["state"] == "requeued":
        return None if cancelled else JobState(job, "pending", reason=view.gate_wait or "in the local queue")
    alive = is_alive(attempt["process"])
    if attempt["state"] == "running" and (alive or (alive is None and not cancelled)):
        return JobState(job, "running", reason=attempt["stage"])
    return None


def _ended_state(store: Store, job: JobInfo, view: _BatchView, index: int, queued: slurm.Queued | None) -> JobState:
    folder = store.run(job.id)
    names_in(folder.root)
    attempt = _attempt(store, job, view.claim)
    if settled := _settled(store, job, attempt):
        return settled
    state = _with_progress(store, JobState(job, "lost", slurm_id=queued.slurm_id if queued else None))
    state.orphan = view.claim if view.receipt is None else None
    if folder.result.exists() and JobResult.read(folder.result).succeeded:
        state.state = "succeeded"
    elif job.id not in view.cancelled and view.blockage:
        state.state, state.failure = "blocked", view.blockage
    elif job.id in view.cancelled or (queued and queued.state == "CANCELLED"):
        state.state = "cancelled"
    elif view.receipt is None and not queued and not attempt:
        state.state = "unsubmitted"
    else:
        log = tail(store.log(job.id), start=attempt["log_start"]) if attempt else ""
        log += tail(view.claim.folder.executor_log(index)) or tail(view.claim.folder.queue_log)
        state.failure = of_vanished_job(queued.state if queued else None, log)
        if state.failure.kind == "stopped" and shutil.disk_usage(store.root).free < _FULL_BYTES:
            state.failure = failure("disk", "The job ended without a result, and the runs folder's disk is full.", log)
    return state


def _attempt(store: Store, job: JobInfo, claim: Claim) -> Record:
    """What the job last said of itself in this batch."""
    attempt = read_record(f"{store.root}/{job.id}/{ATTEMPT_FILE}")
    return attempt if attempt and attempt["batch"] == claim.folder.name else {}


def _settled(store: Store, job: JobInfo, attempt: Record) -> JobState | None:
    if attempt.get("state") not in ("succeeded", "failed"):
        return None
    if not os.access(f"{store.root}/{job.id}/result.json", os.F_OK):
        return JobState(job, "unsubmitted")  # the user has removed the result, to run the job again
    cause = Failure(*attempt["failure"]) if attempt["failure"] else None
    return JobState(job, attempt["state"], attempt["step"], attempt["reward"], None, None, attempt["slurm_id"], cause)


def _unclaimed(store: Store, job: JobInfo) -> JobState:
    """A run folder may have been copied here, or have outlived the ledger."""
    result = store.run(job.id).result
    done = result.exists() and JobResult.read(result).succeeded
    return _with_progress(store, JobState(job, "succeeded" if done else "unsubmitted"))


def _with_progress(store: Store, state: JobState) -> JobState:
    if row := last_metrics(f"{store.root}/{state.job.id}/metrics.jsonl"):
        state.step, state.reward = row["step"] + 1, row.get("rollout/reward_mean")
    return state
