"""Stops jobs. A record in the batch's folder does that on any cluster, and scancel frees a job's place at once.

Either may fail, on a full disk or a silent controller, and the other is still tried.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress

from rollcall.cluster.host import slurm
from rollcall.cluster.host.processes import terminate, terminate_servers_of
from rollcall.cluster.state.entries import Claim, JobInfo
from rollcall.cluster.state.halvings import Halvings
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.outcomes import read_attempt
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.submit.endings import owed_calls
from rollcall.spec import UserError
from rollcall.wording import plural

STOPPING_S = 20
SAVING_S = 600


class NotStopped(UserError):
    """Some jobs go on, and the message says why. `stopped` are the others."""

    def __init__(self, reasons: Counter[str], stopped: list[JobState]) -> None:
        super().__init__("\n".join(f"{plural(count, 'job')} not stopped: {why}" for why, count in reasons.items()))
        self.stopped = stopped


def cancel(
    ledger: Ledger,
    jobs: list[JobInfo],
    now: bool = False,
    on_saving: Callable[[int], None] = lambda count: None,
    warn: Callable[[str], None] = lambda text: None,
    dropped: Collection[str] = (),
) -> list[JobState]:
    """Stops this user's jobs that run or might yet, and returns their states. Unless `now`, they save first.

    Those in `dropped` stay cancelled until they are asked for. If any job goes on, it raises NotStopped once it has
    stopped the others.
    """
    states, foreign, unrecorded = _record(ledger, jobs, not now, dropped)  # first, so that none requeues itself
    saving = [each for each in states if each.state == "running" and each.step and not each.stopping]
    saving = [] if now else [each for each in saving if each.job.id not in unrecorded]
    savers = {state.job.id for state in saving}
    refusals = _scancel(ledger, [state for state in states if state.job.id not in savers])
    unsignalled = _scancel(ledger, saving, "--signal=USR2")  # one may just have ended, and all read the record
    refusals |= _dismiss_feeders(ledger, states, unrecorded)
    if unrecorded:
        why = next(iter(unrecorded.values()))
        warn(f"The cancellation could not be recorded ({why}), so jobs stop without saving, and may show as lost.")
        _stop_local(ledger, [state for state in states if state.job.id in unrecorded])
    if saving:
        on_saving(len(saving))
    awaited = [state for state in states if state.job.id not in refusals and (not now or state.job.id in unrecorded)]
    _await_end(ledger, awaited, SAVING_S if saving else STOPPING_S)

    savers, refusals = savers - unsignalled.keys(), refusals | unsignalled
    states = job_states(ledger, [state.job for state in states])
    going_on = {state.job.id: why for state in states if (why := _why_going_on(state, savers, refusals, unrecorded))}
    if foreign or going_on:
        stopped = [state for state in states if state.job.id not in going_on]
        raise NotStopped(Counter([*foreign.values(), *going_on.values()]), stopped)
    return states


def displace(ledger: Ledger, states: list[JobState]) -> None:
    """Cancels jobs in their old batches before they are queued again, in case Slurm wrongly left them out."""
    states = [state for state in states if state.job.id in ledger.claims and not state.has_paused]
    for claim, its in _by_claim(ledger, states).items():
        if (claim.folder.receipt() or {}).get("void"):  # it never starts, and a record would pass for the user's
            continue
        cancelled = claim.folder.cancelled()
        if ids := [state.job.id for state in its if cancelled.get(state.job.id) is not False]:
            with suppress(PermissionError):  # a teammate's job also gives way to a newer entry in the ledger
                claim.folder.cancel(ids)
        if claim.is_own:
            _scancel(ledger, its)  # one that stays behind stops itself


def _record(
    ledger: Ledger, jobs: list[JobInfo], save: bool, dropped: Collection[str]
) -> tuple[list[JobState], dict[str, str], dict[str, str]]:
    """Records the cancellation in each job's newest batch, even while `advance` moves jobs to new ones.

    Returns this user's jobs, and by job id why others are left alone and why a record could not be written.
    """
    found: dict[str, JobState] = {}
    foreign: dict[str, str] = {}
    unrecorded: dict[str, str] = {}
    while True:
        states = job_states(ledger, [job for job in jobs if job.id in ledger.claims])
        dormant = []
        for claim, its in _by_claim(ledger, [each for each in states if _may_run(each)]).items():
            ids = [state.job.id for state in its]
            if not claim.is_own:  # Slurm would refuse, and the record must not get round that
                why = f"queued by {claim.owner}, who alone can cancel."
                foreign |= {state.job.id: why for state in its if state.active}
                continue
            found |= dict(zip(ids, its, strict=True))
            dormant += [state.job.id for state in its if _is_dormant(state)]
            try:
                claim.folder.cancel(ids, save, dropped)
            except OSError as error:
                unrecorded |= dict.fromkeys(ids, str(error.strerror))
        try:
            # Whoever looked at these jobs before the record now fails to claim them, or has claimed them already.
            if not dormant or ledger.append([], [], None):
                return list(found.values()), foreign, unrecorded
        except OSError as error:
            return list(found.values()), foreign, unrecorded | dict.fromkeys(dormant, str(error.strerror))
        ledger.read_on()


def _may_run(state: JobState) -> bool:
    return state.active or bool(state.in_slurm) or _is_dormant(state)


def _is_dormant(state: JobState) -> bool:
    """Returns whether `advance` might queue the job."""
    return state.awaits_queueing or state.state == "blocked"


def _why_going_on(state: JobState, savers: set[str], refusals: dict[str, str], unrecorded: dict[str, str]) -> str:
    """Says why a cancelled job goes on. It judges by the queue, since scancel exits with 0 for jobs that it skips."""
    job_id = state.job.id
    if not state.active or job_id in savers or state.reason == "completing":
        return ""
    if state.in_slurm or job_id in refusals:
        refusal = refusals.get(job_id, "scancel left it in the queue").rstrip(".")
        later = "" if job_id in unrecorded else " Until then, each ends by itself as soon as it finds the cancellation."
        return f"{refusal}. Cancel again.{later}"
    if job_id in unrecorded:
        return f"only a file in the runs folder can stop it from here ({unrecorded[job_id]}). Fix that, and try again."
    return ""


def _dismiss_feeders(ledger: Ledger, cancelled: list[JobState], unrecorded: dict[str, str]) -> dict[str, str]:
    """Ends each feeder that has nothing left to queue, or that would queue a job for want of a record."""
    refusals: dict[str, str] = {}
    for feeder in {state.feeder for state in cancelled if state.feeder}:
        its = [ledger.jobs[job_id] for job_id, (claim, _) in ledger.claims.items() if claim.feeder == feeder]
        exposed = [job.id for job in its if job.id in unrecorded]
        try:
            if exposed or not _has_work_left(ledger, its):
                slurm.ask("scancel", "--quiet", f"--name={slurm.feeder_name(feeder)}")
        except slurm.SlurmError as error:  # with the records, it finds nothing to queue, and ends
            refusals |= dict.fromkeys(exposed, str(error))
    return refusals


def _has_work_left(ledger: Ledger, fed: list[JobInfo]) -> bool:
    halvings = Halvings(ledger.store)
    waiting = (each.active and (not each.slurm_id or halvings.of(each.job.id)) for each in job_states(ledger, fed))
    return any(waiting) or any(owed_calls(ledger, [job.id for job in fed], "slurm"))


def _stop_local(ledger: Ledger, states: list[JobState]) -> None:
    """Signals this machine's jobs. A local queue is ended only if none of the jobs that it has left is to run."""
    for claim, its in _by_claim(ledger, states).items():
        if claim.executor != "local":
            continue
        others = [ledger.jobs[job_id] for job_id in set(claim.jobs) - {state.job.id for state in its}]
        if not any(state.state == "pending" for state in job_states(ledger, others)):
            terminate_servers_of(claim.folder.path)
        for state in its:
            if (attempt := read_attempt(ledger.store.run(state.job.id).root)).get("state") == "running":
                terminate(attempt["process"])


def _await_end(ledger: Ledger, states: list[JobState], patience_s: float) -> None:
    started = time.monotonic()
    while states and (waited := time.monotonic() - started) < patience_s:
        with suppress(slurm.SlurmError):
            states = [state for state in job_states(ledger, [state.job for state in states]) if state.active]
            _scancel(ledger, [state for state in states if state.in_slurm and state.state == "pending"])  # requeued
        if states:
            time.sleep(min(1 + waited / 10, 10) if any(state.in_slurm for state in states) else 0.2)


def _scancel(ledger: Ledger, states: list[JobState], *options: str) -> dict[str, str]:
    """Returns scancel's refusals by job id."""
    refusals: dict[str, str] = {}
    for claim, its in _by_claim(ledger, [state for state in states if state.in_slurm is not False]).items():
        if claim.executor != "slurm":
            continue
        array = (claim.folder.receipt() or {}).get("slurm_id")
        ids = [state.slurm_id or (array and f"{array}_{ledger.claims[state.job.id][1]}") for state in its]
        is_whole = len(its) == len(claim.jobs)
        try:
            slurm.cancel(claim.folder.slurm_name(), None if is_whole else list(filter(None, ids)), *options)
            if is_whole and claim.after and not options:
                slurm.ask("scancel", f"--name={slurm.judge_name(claim.folder.name)}")
        except slurm.SlurmError as error:
            refusals |= dict.fromkeys((state.job.id for state in its), str(error))
    return refusals


def _by_claim(ledger: Ledger, states: list[JobState]) -> dict[Claim, list[JobState]]:
    groups: dict[Claim, list[JobState]] = {}
    for state in states:
        groups.setdefault(ledger.claims[state.job.id][0], []).append(state)
    return groups
