"""Judges gates, ranks the arms of halvings, and queues what may now run.

Everything here is safe to call at any time, from a login or a compute node, and by several processes at once: the
ledger gives each job to one caller, and a batch keeps the first verdict that is recorded for it.
"""

from __future__ import annotations

from contextlib import suppress

from rollcall.cluster.host.records import Damaged
from rollcall.cluster.state.batch import Gate
from rollcall.cluster.state.entries import Claim
from rollcall.cluster.state.halvings import Halvings
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.submit.handover import Handover, Outcome
from rollcall.cluster.submit.judging import judge, settle_gate
from rollcall.cluster.submit.ranking import rank_arms
from rollcall.cluster.submit.retrying import retry
from rollcall.cluster.submit.room import room_for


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
        elif any(state.in_slurm for state in states) and (gate := gate_of(claim)):
            settle_gate(ledger, claim.folder, gate)
    return handover.outcome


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


def gate_of(claim: Claim) -> Gate | None:
    with suppress(Damaged):  # one damaged batch must not hold the others back
        return claim.folder.read().after if claim.after else None
    return None


def _due(ledger: Ledger, claim: Claim, states: list[JobState], unqueued: set[str]) -> list[JobInfo]:
    """Returns the jobs of one batch that `advance` should queue."""
    waiting = [state.job for state in states if state.awaits_queueing]
    blocked = [state.job for state in states if state.state == "blocked"]
    gate = gate_of(claim) if waiting or blocked else None
    if gate and blocked:
        return waiting + (blocked if judge(ledger.store, gate)["verdict"] == "pass" else [])
    if gate and claim.feeder and not gate.skipped_by:  # in the queue, they would take the places of the gate's jobs
        if unqueued.isdisjoint(gate.jobs):
            settle_gate(ledger, claim.folder, gate)
        return waiting if claim.folder.may_start() else []
    return waiting
