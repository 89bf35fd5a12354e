"""Derives each job's state from the scheduler and its run folder.

The order of the reads matters. Receipts come before the queue, and the queue before the last look at a run folder,
so a job that is handed over or that finishes meanwhile is never taken for lost.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from rollcall.cluster.host import slurm
from rollcall.cluster.host.processes import is_alive
from rollcall.cluster.host.records import Damaged, Record, names_in
from rollcall.cluster.host.tails import last_metrics, tail
from rollcall.cluster.state import lease
from rollcall.cluster.state.batch_views import BatchView, look_at
from rollcall.cluster.state.entries import Claim, JobInfo
from rollcall.cluster.state.failures import Failure, classify, failure, of_vanished_job
from rollcall.cluster.state.halvings import Halving, Halvings
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.outcomes import has_succeeded, read_attempt, read_result
from rollcall.cluster.state.store import Store
from rollcall.spec import State
from rollcall.spec.algorithms import supervised_loss
from rollcall.wording import printable

STATES: tuple[State, ...] = get_args(State)
_FULL_BYTES = 2**20
_INTERRUPTED = "The submission was interrupted before it had queued this job."
_UNRECORDED = "The ledger has no batch with this job."
_UNTENDED = "It has paused for its halving, and nothing is left running to rank the arms and queue it again."
_UNHEEDED = "to be cancelled, but Slurm still has it"


@dataclass(slots=True)
class JobState:
    job: JobInfo
    state: State
    step: int = 0  # steps done
    reward: float | None = None
    time_left: str | None = None
    reason: str | None = None  # why it waits, or what it is doing
    slurm_id: str | None = None
    failure: Failure | None = None
    orphan: Claim | None = None  # its batch, if the submitter died before any receipt was written
    gate_skipped_by: str | None = None
    summary: dict[str, Any] | None = None  # of a job that has succeeded
    in_slurm: bool | None = None  # whether this cluster has it pending or running; None where that is not certain
    loss: float | None = None  # of the newest step of an `sft` job that has not ended
    stopping: bool = False  # it runs or is in Slurm's queue, but has been told to stop without saving
    feeder: str | None = None  # the feeder that will queue it, while a submit limit holds it back
    has_paused: bool = False  # it has left the queue by itself, at a step of its halving
    at_rung: bool = False  # it cannot go on before the arms have been ranked

    @property
    def active(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def awaits_queueing(self) -> bool:
        return self.state == "unsubmitted" or self.feeder is not None or (self.has_paused and self.state == "pending")


def counts_text(counts: Mapping[State, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts.get(state))


def job_states(ledger: Ledger, jobs: list[JobInfo]) -> list[JobState]:
    store = ledger.store
    started, halvings = set(names_in(store.root)), Halvings(store)
    private = _private(ledger, jobs, started)
    found: dict[str, JobState] = {}
    unsettled: dict[Claim, dict[int, JobInfo]] = {}
    for job in jobs:
        claim, index = ledger.claims.get(job.id, (None, 0))
        if job.id in private:
            found[job.id] = JobState(job, "private", reason=f"of {claim.user}" if claim and claim.user else None)
        elif claim is None:  # a run folder may have been copied here, or have outlived the ledger
            found[job.id] = (job.id in started and _by_result(store, job, None)) or _unsubmitted(job, _UNRECORDED)
        elif job.id in started and (state := _settled(store, job, attempt := _attempt(store, job, claim))):
            if state.state == "succeeded" and "rung" in attempt and (halving := halvings.of(job.id)):
                state.reason = halving.last_word(job.id)
            if state.state == "unsubmitted" and job.id in claim.folder.cancelled():
                state.state, state.reason = "cancelled", None
            found[job.id] = state
        else:
            unsettled.setdefault(claim, {})[index] = job
    for claim, view in look_at(ledger, {claim: list(its) for claim, its in unsettled.items()}).items():
        for index, job in unsettled[claim].items():
            found[job.id] = _state(store, job, view, index, job.id in started, halvings)
    for job in jobs:
        if claim := ledger.claim_of(job.id):
            state = found[job.id]
            state.gate_skipped_by = claim.gate_skipped_by
            state.failure = state.failure and Failure(*claim.folder.masker.json(list(state.failure)))
    return [found[job.id] for job in jobs]


def current_states(ledger: Ledger, jobs: list[JobInfo]) -> list[JobState]:
    """Returns the states by the newest ledger. A job that has just moved to a new batch looks ended in its old one."""
    while True:
        claims = [ledger.claims.get(job.id) for job in jobs]
        states = job_states(ledger, jobs)
        ledger.read_on()
        if claims == [ledger.claims.get(job.id) for job in jobs]:
            return states


def _private(ledger: Ledger, jobs: list[JobInfo], started: set[str]) -> set[str]:
    """Finds other users' jobs whose folders this user cannot read. Their state is unknown, so none is queued again."""
    found = set()
    for job in jobs:
        claim = ledger.claim_of(job.id)
        if claim is None or not claim.is_own:
            folders = [claim.folder.path] if claim else []
            folders += [ledger.store.root / job.id] if job.id in started else []
            if any(folder.exists() and not os.access(folder, os.R_OK | os.X_OK) for folder in folders):
                found.add(job.id)
    return found


def _state(store: Store, job: JobInfo, view: BatchView, index: int, started: bool, halvings: Halvings) -> JobState:
    queued = view.queue.get(index)
    state = None
    if not view.void:
        state = _listed(store, job, view, queued, started) if queued else _unlisted(store, job, view)
    has_paused = (started or not state) and _attempt(store, job, view.claim).get("state") == "paused"
    if view.void or has_paused:
        state = _in_no_queue(job, view, halvings.of(job.id), has_paused)
        state.in_slurm, state.has_paused = False, has_paused
        return _with_progress(store, state) if started or has_paused else state
    if state is None:
        state = _ended_state(store, job, view, index, queued)
    elif job.id in view.cancelled and state.state == "pending":  # it would end as soon as it started
        state.stopping = queued is not None
        state.state, state.reason = ("pending", _UNHEEDED) if queued else ("cancelled", None)
    elif job.id in view.cancelled:
        state.stopping = not view.cancelled[job.id]
        if state.reason != "completing":  # by which `cancel` knows that Slurm has ended it
            state.reason = "stopping" if state.stopping else "saving, to stop"
    if queued or view.elsewhere:
        state.in_slurm = bool(queued and not queued.ended)
    return _with_progress(store, state) if started or not state.active else state


def _in_no_queue(job: JobInfo, view: BatchView, halving: Halving | None, has_paused: bool) -> JobState:
    """Returns the state of a job that was held back, or that has paused at a step of its halving."""
    if halving and (stop := halving.stop_of(job.id)):
        ranking, standing = stop
        if ranking.is_void:
            message = f"No arm could be ranked at step {ranking.step}. Of this one, {standing.why}."
            return JobState(job, "blocked", failure=failure("halving", message))
        return JobState(job, "outranked", reason=ranking.text_of(standing))
    if job.id in view.cancelled:
        return JobState(job, "cancelled")
    if view.blockage:
        return JobState(job, "blocked", failure=view.blockage)
    at_rung = bool(halving and not halving.may_run(job.id))
    if not (view.is_fed or view.elsewhere or (has_paused and view.holds_local_jobs())):
        return _unsubmitted(job, _UNTENDED if has_paused or at_rung else _why_void(view))
    why = "paused until the arms are ranked" if at_rung else view.elsewhere or view.gate_wait
    why = why or ("to be queued again" if has_paused else "held back by the submit limit")
    return JobState(job, "pending", reason=why, feeder=view.claim.feeder, at_rung=at_rung)


def _unsubmitted(job: JobInfo, why: str) -> JobState:
    return JobState(job, "unsubmitted", reason=why, in_slurm=False)


def _why_void(view: BatchView) -> str:
    if isinstance(reason := (view.receipt or {}).get("reason"), str):
        return printable(reason)
    if view.claim.feeder:
        return "The submit limit or a halving held it back, and no job is left in Slurm to queue it."
    return _INTERRUPTED if "reason" in (view.receipt or {}) else "sbatch refused it, or the submission was interrupted."


def _listed(store: Store, job: JobInfo, view: BatchView, queued: slurm.Queued, started: bool) -> JobState | None:
    if queued.ended:
        return None
    if queued.state.startswith(("PENDING", "REQUEUE", "RESV_DEL_HOLD", "SPECIAL_EXIT")):
        why = view.gate_wait if view.gate_wait and queued.reason in ("Dependency", "None") else queued.reason
        return JobState(job, "pending", reason=why, slurm_id=queued.slurm_id)
    stage = _attempt(store, job, view.claim).get("stage") if started else None
    reason = stage if queued.state == "RUNNING" else queued.state.lower()
    return JobState(job, "running", time_left=queued.time_left, reason=reason, slurm_id=queued.slurm_id)


def _unlisted(store: Store, job: JobInfo, view: BatchView) -> JobState | None:
    """Returns the state of a live job that Slurm does not list. A job that shows signs of life is running."""
    if view.submitting:
        return JobState(job, "pending", reason="being submitted")
    attempt, is_local = _attempt(store, job, view.claim), view.holds_local_jobs()
    if attempt.get("state") == "running":
        alive = is_alive(attempt["process"])
        if alive is None and isinstance(number := attempt.get("claim"), int):
            alive = lease.is_live(store.run(job.id), number)
        if alive or (alive is None and (is_local or view.elsewhere) and job.id not in view.cancelled):
            slurm_id = None if view.elsewhere else attempt.get("slurm_id")
            return JobState(job, "running", reason=view.elsewhere or attempt["stage"], slurm_id=slurm_id)
    elif attempt.get("state") == "requeued" or not (attempt or _has_ended_unrecorded(store, job)):
        if is_local:
            return JobState(job, "pending", reason=view.gate_wait or "in the local queue")
        if view.elsewhere and view.receipt and not view.blockage:
            return JobState(job, "pending", reason=view.elsewhere)
    return None


def _ended_state(store: Store, job: JobInfo, view: BatchView, index: int, queued: slurm.Queued | None) -> JobState:
    names_in(store.run(job.id).root)
    attempt = _attempt(store, job, view.claim)
    if settled := _settled(store, job, attempt) or _by_result(store, job, view):
        return settled
    state = JobState(job, "lost", slurm_id=queued.slurm_id if queued else None)
    state.orphan = view.claim if view.receipt is None and not view.queue else None
    if job.id not in view.cancelled and view.blockage:
        state.state, state.failure = "blocked", view.blockage
    elif job.id in view.cancelled or (queued and queued.state == "CANCELLED"):
        state.state = "cancelled"
    elif view.receipt is None and not queued and not attempt:
        state.state, state.reason = "unsubmitted", _INTERRUPTED
    else:
        log = tail(store.log(job.id), start=attempt["log_start"]) if attempt else ""
        log += tail(view.claim.folder.executor_log(index)) or tail(view.claim.folder.queue_log)
        log = log and view.claim.folder.masker.text(log)  # before its lines are cut short
        state.failure = of_vanished_job(queued.state if queued else None, log)
        if state.failure.kind == "stopped" and shutil.disk_usage(store.root).free < _FULL_BYTES:
            state.failure = failure("disk", "The job ended without a result, and the runs folder's disk is full.", log)
    return state


def _attempt(store: Store, job: JobInfo, claim: Claim) -> Record:
    """Returns the job's attempt.json if this batch wrote it, and otherwise an empty record."""
    attempt = read_attempt(f"{store.root}/{job.id}")
    return attempt if attempt.get("batch") == claim.folder.name else {}


def _has_ended_unrecorded(store: Store, job: JobInfo) -> bool:
    """Detects a result that attempt.json omits, because that is damaged or a frozen older attempt replaced it."""
    folder = store.run(job.id)
    return folder.result.exists() and (not (attempt := read_attempt(folder.root)) or has_succeeded(folder, attempt))


def _settled(store: Store, job: JobInfo, attempt: Record) -> JobState | None:
    if attempt.get("state") not in ("succeeded", "failed"):
        return None
    state = JobState(job, attempt["state"], attempt["step"], attempt["reward"], slurm_id=attempt["slurm_id"])
    state.failure, state.in_slurm = attempt["failure"] and Failure(*attempt["failure"]), False
    try:
        result = read_result(f"{store.root}/{job.id}", attempt)
    except Damaged as error:
        state.state, state.failure = "failed", state.failure or failure("damaged", str(error))
        return state
    if result is None:
        return _unsubmitted(job, "Its result.json was removed.")
    state.summary = result.summary if result.succeeded else None
    return state


def _by_result(store: Store, job: JobInfo, view: BatchView | None) -> JobState | None:
    """Derives the state from result.json. Beside an attempt.json a failure does not count, as it may be older."""
    root = store.run(job.id).root
    attempt = read_attempt(root)
    try:
        result = read_result(root, attempt)
    except Damaged as error:
        return _with_progress(store, JobState(job, "failed", failure=failure("damaged", str(error))))
    if result and result.succeeded:
        return _with_progress(store, JobState(job, "succeeded", summary=result.summary))
    if result and view and not attempt:
        return JobState(job, "failed", failure=classify(result.error or "", "", "other"))
    return None


def _with_progress(store: Store, state: JobState) -> JobState:
    if row := last_metrics(f"{store.root}/{state.job.id}/metrics.jsonl"):
        state.step, state.reward = row["step"] + 1, row.get("rollout/reward_mean")
        state.loss = supervised_loss(row)
    return state
