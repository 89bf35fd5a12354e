"""Stops jobs. A record in the batch's folder does that on any cluster; scancel only frees a job's place sooner."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from rollcall.cluster.host import slurm
from rollcall.cluster.state.entries import Claim, JobInfo
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import JobState, job_states

STOPPING_S = 20
SAVING_S = 600


def cancel(
    ledger: Ledger, jobs: list[JobInfo], now: bool = False, on_saving: Callable[[int], None] = lambda count: None
) -> list[JobState]:
    """Stops the jobs that run or might yet, and returns their states. Unless `now`, it waits while they save."""
    states = _record(ledger, jobs, save=not now)  # first, so that none requeues itself
    saving = [] if now else [each for each in states if each.state == "running" and each.step and not each.stopping]
    savers = {state.job.id for state in saving}
    _scancel(ledger, [state for state in states if state.job.id not in savers])
    with suppress(slurm.SlurmError):  # one may just have ended
        _scancel(ledger, saving, "--signal=USR2")
    with suppress(slurm.SlurmError):  # a feeder that stays behind finds nothing to queue, and ends
        _dismiss_feeders(ledger, states)
    if saving:
        on_saving(len(saving))
    return states if now else _await_end(ledger, states, SAVING_S if saving else STOPPING_S)


def displace(ledger: Ledger, states: list[JobState]) -> None:
    """Cancels jobs in their old batches before they are queued again, in case Slurm wrongly left them out."""
    states = [state for state in states if state.job.id in ledger.claims]
    for claim, its in _by_claim(ledger, states).items():
        if (claim.folder.receipt() or {}).get("void"):  # it never starts, and a record would pass for the user's
            continue
        cancelled = claim.folder.cancelled()
        if ids := [state.job.id for state in its if cancelled.get(state.job.id) is not False]:
            claim.folder.cancel(ids)
        with suppress(slurm.SlurmError):  # one that stays behind stops itself
            _scancel(ledger, its)


def _record(ledger: Ledger, jobs: list[JobInfo], save: bool) -> list[JobState]:
    """Records the cancellation in each job's newest batch, even while `advance` moves jobs to new ones."""
    found: dict[str, JobState] = {}
    while True:
        claimed = [job for job in jobs if job.id in ledger.claims]
        states = [
            state for state in job_states(ledger, claimed) if state.active or state.in_slurm or _is_dormant(state)
        ]
        for claim, its in _by_claim(ledger, states).items():
            claim.folder.cancel([state.job.id for state in its], save)
        found |= {state.job.id: state for state in states}
        # Whoever looked at these jobs before the record now fails to claim them, or has claimed them already.
        if not any(map(_is_dormant, states)) or ledger.append([], [], None):
            return list(found.values())
        ledger.read_on()


def _is_dormant(state: JobState) -> bool:
    """Returns whether `advance` might queue the job."""
    return state.awaits_queueing or state.state == "blocked"


def _dismiss_feeders(ledger: Ledger, cancelled: list[JobState]) -> None:
    for feeder in {state.feeder for state in cancelled if state.feeder}:
        its = [ledger.jobs[job_id] for job_id, (claim, _) in ledger.claims.items() if claim.feeder == feeder]
        if not any(state.active and not state.slurm_id for state in job_states(ledger, its)):
            slurm.ask("scancel", "--quiet", f"--name={slurm.feeder_name(feeder)}")


def _await_end(ledger: Ledger, states: list[JobState], patience_s: float) -> list[JobState]:
    started = time.monotonic()
    while any(state.active for state in states) and (waited := time.monotonic() - started) < patience_s:
        time.sleep(min(1 + waited / 10, 10) if any(state.in_slurm for state in states) else 0.2)
        with suppress(slurm.SlurmError):
            states = job_states(ledger, [state.job for state in states])
            _scancel(ledger, [state for state in states if state.in_slurm and not state.active])  # requeued meanwhile
    return states


def _scancel(ledger: Ledger, states: list[JobState], *options: str) -> None:
    for claim, its in _by_claim(ledger, [state for state in states if state.in_slurm is not False]).items():
        if claim.executor != "slurm":
            continue
        if len(its) == len(claim.jobs):
            slurm.cancel(claim.folder.name, None, *options)
            if claim.after and not options:
                slurm.ask("scancel", f"--name={slurm.judge_name(claim.folder.name)}")
            continue
        array = (claim.folder.receipt() or {}).get("slurm_id")
        ids = [state.slurm_id or (array and f"{array}_{ledger.claims[state.job.id][1]}") for state in its]
        slurm.cancel(claim.folder.name, list(filter(None, ids)), *options)


def _by_claim(ledger: Ledger, states: list[JobState]) -> dict[Claim, list[JobState]]:
    groups: dict[Claim, list[JobState]] = {}
    for state in states:
        groups.setdefault(ledger.claims[state.job.id][0], []).append(state)
    return groups
