"""Queues a submission, and runs its feeder: the small Slurm job that calls `advance` until nothing is left to do."""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rollcall.cluster.advance import advance, gate_of
from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import Damaged, read_record, replace_record
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.budgets import Budget
from rollcall.cluster.state.halvings import Halvings
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.states import job_states
from rollcall.cluster.submit.endings import call_if_ended, owed_calls
from rollcall.cluster.submit.feeder import Feeder
from rollcall.cluster.submit.handover import Handover, Outcome
from rollcall.cluster.submit.room import all_fit
from rollcall.cluster.submit.submission import Submission
from rollcall.config.runner import Runner

MOST_FAILED_RUNS = 12  # of a feeder in a row, which is about an hour
_REQUEUE_PAUSES_S = (0, 15, 30, 60, 120)  # long enough for a controller to restart


class _Left(NamedTuple):
    """Says what a feeder has yet to do."""

    for_room: int  # the jobs that wait for a place in the queue
    for_others: int  # those that wait for a gate, or for a halving's other arms
    is_needed: bool


def queue_missing(submission: Submission) -> Outcome:
    """Queues the submission's missing jobs. If the submit limit has no room for all, a feeder queues the rest later."""
    ledger, handover = submission.ledger, Handover(submission.ledger)
    _attach_halvings_and_budgets(submission)
    on_slurm = [batch for batch in submission.batches if batch.runner.executor == "slurm"]
    races = any(batch.pauses or (batch.after and batch.after.is_race) for batch in on_slurm)
    submission.is_tended = any(batch.runner.on_sweep_end for batch in on_slurm)
    submission.is_held = races or not all_fit(on_slurm, submission.site, with_feeder=submission.is_tended)
    handover.queue(submission)
    outcome = handover.outcome
    outcome.sweep = submission.sweep
    if submission.feeder:
        feeder = Feeder(BatchFolder(ledger.store.batches / submission.feeder))
        (_start_feeding if submission.is_held else _start_watching)(ledger, feeder, handover)
    if not (outcome.queued or outcome.held or outcome.waiting):
        for ending in handover.endings:
            ending.record.unlink(missing_ok=True)
    return outcome


def run_feeder_job(batch_path: str) -> None:
    """Queues held jobs from a small Slurm job, and sees to it that it runs again while any are left."""
    feeder = Feeder(BatchFolder(Path(batch_path)))
    tally, failed = feeder.folder.feeder / "failed-runs.json", 0
    with suppress(Damaged):
        failed = (read_record(tally, {"count": int}) or {"count": 0})["count"]
    if failed >= MOST_FAILED_RUNS:
        sys.exit(f"Giving up after {failed} failed runs. `rollcall submit` queues the jobs that are left.")
    replace_record(tally, {"count": failed + 1})  # ahead, since a run may be killed
    is_done = False
    try:
        ledger = Ledger(feeder.folder.store)
        feeder.queue_next(ledger.site, run_feeder_job)
        handover = Handover(ledger)
        is_done = not _feed(ledger, feeder, handover, is_job=True).is_needed
        problems = [reason for _, reason in handover.outcome.refused] + handover.outcome.left_out
        count = sum(len(batch.specs) for batch, _ in handover.outcome.queued)
        print(f"{time.strftime('%F %T')} queued {count} jobs", *problems, sep="\n")
        if count or not problems:
            replace_record(tally, {"count": 0})
    finally:
        if not (is_done or feeder.next_id):
            _requeue_self()


def _attach_halvings_and_budgets(submission: Submission) -> None:
    """Marks the batches of halvings, and opens budgets. One that the user has agreed to exceed grows to fit."""
    store, hours = submission.ledger.store, defaultdict[Runner, float](float)
    for batch in submission.batches:
        if batch.runner.executor == "slurm" and batch.runner.gpu_hour_budget is not None and batch.gpus:
            hours[batch.runner] += batch.gpu_hours
    budgets = {its: Budget.open(store, max(its.gpu_hour_budget or 0, n), n).name for its, n in hours.items()}
    halvings = Halvings(store)

    def attached(batch: Batch) -> Batch:
        pauses = any(halvings.of(spec.id) for spec in batch.specs)
        return dataclasses.replace(batch, pauses=pauses, budget=budgets.get(batch.runner))

    submission.amend(attached)


def _start_watching(ledger: Ledger, feeder: Feeder, handover: Handover) -> None:
    """Queues the feeder of a submission whose jobs are in Slurm already, for the script at the sweep's end."""
    if not (queued := [slurm_id for _, slurm_id in handover.outcome.queued if slurm_id]):
        return
    if handover.outcome.refused:  # the feeder would take those jobs for its own
        handover.outcome.warnings.append("`on-sweep-end` will be called only if you submit the missing jobs too.")
        return
    why = "the submit limit has no room for it"
    try:
        feeder.queue_next(ledger.site, run_feeder_job)
        if feeder.next_id:
            feeder.wake_after(queued, for_room=False)
    except slurm.SlurmError as error:
        why = str(error)
    if not feeder.next_id:
        handover.outcome.warnings.append(f"`on-sweep-end` will not be called, since its job was not queued: {why}")


def _start_feeding(ledger: Ledger, feeder: Feeder, handover: Handover) -> None:
    """Does the feeder's first run here, where the user sees a refusal. After one, no job waits for a feeder."""
    outcome = handover.outcome
    try:
        feeder.queue_next(ledger.site, run_feeder_job)
    except slurm.SlurmError as error:
        outcome.refused.append((feeder.folder.read(), f"Slurm refused the job that would queue them in turn: {error}"))
        return
    left = _feed(ledger, feeder, handover, is_job=False)
    for folder in {claim.folder for claim, _ in ledger.claims.values() if claim.feeder == feeder.folder.name}:
        if (verdict := folder.verdict()) and not folder.may_start():
            outcome.blocked.append((folder.read(), f"{verdict['verdict']}: {verdict['reason']}"))
    if outcome.refused or outcome.left_out:
        feeder.dismiss_next()
    elif feeder.next_id:
        outcome.held, outcome.waiting = left.for_room, left.for_others
    else:
        outcome.stranded = left.for_room + left.for_others


def _feed(ledger: Ledger, feeder: Feeder, handover: Handover, is_job: bool) -> _Left:
    """Queues what there is room for, and settles when the feeder runs next. `is_job` says that it runs in Slurm."""
    name, outcome = feeder.folder.name, handover.outcome
    jobs = [job for job in ledger.jobs.values() if job.id in ledger.claims and ledger.claims[job.id][0].feeder == name]
    watched = [ledger.jobs[job_id] for job_id in _watched(ledger, jobs) if job_id in ledger.claims]
    # One that ends while a gate is being judged must wake the feeder too.
    awaited = [state.slurm_id for state in job_states(ledger, watched) if state.in_slurm]
    advance(ledger, jobs, handover)
    for ending in list(owed_calls(ledger, [job.id for job in jobs], "slurm")) if is_job else ():
        call_if_ended(ledger, ending)
    awaited += [state.slurm_id for state in job_states(ledger, watched) if state.in_slurm]
    if not (left := _left(ledger, jobs)).is_needed:
        feeder.dismiss_next()
    elif feeder.next_id and not (outcome.refused or outcome.left_out):
        if awaited:
            with suppress(slurm.SlurmError):  # it then starts in some minutes anyway
                feeder.wake_after(list(filter(None, awaited)), for_room=bool(left.for_room))
        elif left.for_room and (is_job or not feeder.other_jobs()):  # the next run has taken the only free place
            feeder.dismiss_next()
            advance(ledger, jobs, handover)
            return _left(ledger, jobs)
    return left


def _watched(ledger: Ledger, jobs: list[JobInfo]) -> list[str]:
    """Adds to a feeder's own jobs those of their gates, their halvings and the sweeps whose end it awaits."""
    ids = [job.id for job in jobs]
    gates = filter(None, map(gate_of, {ledger.claims[job_id][0] for job_id in ids}))
    others = [job_id for gate in gates for job_id in gate.jobs]
    others += [job_id for halving in Halvings(ledger.store).of_any(ids) for job_id in halving.arm_of]
    others += [job_id for ending in owed_calls(ledger, ids, "slurm") for job_id in ledger.sweeps[ending.sweep]]
    return list(dict.fromkeys(ids + others))


def _left(ledger: Ledger, jobs: list[JobInfo]) -> _Left:
    """Counts the jobs yet to be queued, with those that another process is handing over: it may have been killed."""
    states, ids = job_states(ledger, jobs), [job.id for job in jobs]
    unqueued = [each for each in states if each.awaits_queueing or (each.state == "pending" and not each.slurm_id)]
    awaits_gate = functools.cache(
        lambda claim: bool(claim.after and not (claim.gate_skipped_by or claim.folder.verdict()))
    )
    for_others = sum(each.at_rung or awaits_gate(ledger.claims[each.job.id][0]) for each in unqueued)
    # The last arms are ranked when they have finished.
    halvings = Halvings(ledger.store)
    races = any(each.active and halvings.of(each.job.id) for each in states) or any(
        each.state == "succeeded" and (its := halvings.of(each.job.id)) and its.awaits_end(each.job.id)
        for each in states
    )
    is_needed = bool(unqueued) or races or any(owed_calls(ledger, ids, "slurm"))
    return _Left(len(unqueued) - for_others, for_others, is_needed)


def _requeue_self() -> None:
    for pause_s in _REQUEUE_PAUSES_S:
        time.sleep(pause_s)
        with suppress(slurm.SlurmError):
            slurm.ask("scontrol", "requeue", slurm.own_id())
            return
