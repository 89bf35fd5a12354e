"""Judges gates, ranks the arms of halvings, and queues what may now run.

Everything here is safe to call at any time, from a login or a compute node, and by several processes at once: the
ledger gives each job to one caller, and a batch keeps the first verdict that is recorded for it.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import Damaged, read_record, replace_record
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.budgets import Budget
from rollcall.cluster.state.entries import Claim
from rollcall.cluster.state.halvings import Halvings
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.submit.endings import call_if_ended, owed_calls
from rollcall.cluster.submit.feeder import Feeder
from rollcall.cluster.submit.handover import Handover, Outcome
from rollcall.cluster.submit.judging import judge, settle_gate
from rollcall.cluster.submit.ranking import rank_arms
from rollcall.cluster.submit.retrying import retry
from rollcall.cluster.submit.room import all_fit, room_for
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


def advance(ledger: Ledger, jobs: list[JobInfo], handover: Handover | None = None) -> Outcome:
    """Moves this user's submitted jobs on, from what is stored of them. With nothing to do, it writes nothing.

    As far as the submit limit allows, it queues the jobs that were held back, those that Slurm refused or never got,
    and the blocked jobs whose gate passes by now. It also judges the gates that pending jobs wait for, and ranks
    the arms of halvings. Jobs that failed, were lost or were cancelled are left to `retry`.
    """
    ledger.read_on()
    handover = handover or Handover(ledger)
    halvings = Halvings(ledger.store)
    own_ids = [job.id for job in jobs if job.id in ledger.claims and ledger.claims[job.id][0].is_own]
    for halving in halvings.of_any(own_ids):
        rank_arms(ledger, halving)
    own: dict[Claim, list[JobState]] = {}
    for state in job_states(ledger, [job for job in jobs if job.id in ledger.claims]):
        if (claim := ledger.claims[state.job.id][0]).is_own:
            own.setdefault(claim, []).append(state)
    unqueued = {state.job.id for states in own.values() for state in states if state.awaits_queueing}
    queued = sum(bool(state.in_slurm) for states in own.values() for state in states)
    for claim, states in sorted(own.items(), key=lambda item: bool(item[0].after)):
        due = _due(ledger, claim, states, unqueued)
        if due := [job for job in due if not (its := halvings.of(job.id)) or its.may_run(job.id)]:
            queued += _queue_some(ledger, claim, due, queued, handover)
        elif any(state.in_slurm for state in states) and (gate := _gate_of(claim)):
            settle_gate(ledger, claim.folder, gate)
    return handover.outcome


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
    """A submission that is above a runner's budget has been agreed to, and may take what it showed."""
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
    gates = filter(None, map(_gate_of, {ledger.claims[job_id][0] for job_id in ids}))
    others = [job_id for gate in gates for job_id in gate.jobs]
    others += [job_id for halving in Halvings(ledger.store).of_any(ids) for job_id in halving.arm_of]
    others += [job_id for ending in owed_calls(ledger, ids, "slurm") for job_id in ledger.sweeps[ending.sweep]]
    return list(dict.fromkeys(ids + others))


def _left(ledger: Ledger, jobs: list[JobInfo]) -> _Left:
    """Also counts the jobs that another process is handing over, since that may have been killed."""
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


def _queue_some(ledger: Ledger, claim: Claim, due: list[JobInfo], queued: int, handover: Handover) -> int:
    """Queues as many of a batch's jobs as there is room for, beside the `queued` ones. Returns their number."""
    try:
        batch = claim.folder.read()
    except Damaged as error:
        handover.outcome.left_out.append(str(error))
        return 0
    imports = bool(handover.unimported(batch))
    room = room_for(len(due) + imports, batch, ledger.site)
    imports = imports and room > 1  # with one place, the job imports for itself
    room = min(room - imports, len(due))
    if claim.feeder and queued and batch.runner.max_parallel:  # an array's throttle does not count the earlier arrays
        room = min(room, batch.runner.max_parallel - queued)
    if room <= 0:
        return 0
    submission, problems = retry(ledger, due[:room], ledger.store.project, wanted=("unsubmitted", "blocked"))
    submission.go_on_from(claim)
    handover.outcome.left_out += problems
    handover.queue(submission, imports)
    return room


def _gate_of(claim: Claim) -> Gate | None:
    with suppress(Damaged):  # one damaged batch must not hold the others back
        return claim.folder.read().after if claim.after else None
    return None


def _due(ledger: Ledger, claim: Claim, states: list[JobState], unqueued: set[str]) -> list[JobInfo]:
    """Returns the jobs of one batch that `advance` should queue."""
    waiting = [state.job for state in states if state.awaits_queueing]
    blocked = [state.job for state in states if state.state == "blocked"]
    gate = _gate_of(claim) if waiting or blocked else None
    if gate and blocked:
        return waiting + (blocked if judge(ledger.store, gate)["verdict"] == "pass" else [])
    if gate and claim.feeder and not gate.skipped_by:  # in the queue, they would take the places of the gate's jobs
        if unqueued.isdisjoint(gate.jobs):
            settle_gate(ledger, claim.folder, gate)
        return waiting if claim.folder.may_start() else []
    return waiting
