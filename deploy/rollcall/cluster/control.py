"""Cancels jobs, and queues them again as they were submitted."""

from __future__ import annotations

import time

from rollcall.cluster import slurm
from rollcall.cluster.ledger import Claim, JobInfo, Ledger
from rollcall.cluster.resources import Site
from rollcall.cluster.states import JobState, job_states
from rollcall.cluster.submission import WITHOUT_RESULT, Submission

RETRIED = WITHOUT_RESULT | {"failed"}
_PATIENCE_S = 20
_IDS_PER_CALL = 500


def cancel(ledger: Ledger, jobs: list[JobInfo]) -> list[JobState]:
    """The states of the jobs that were active, once they have stopped or some seconds have passed."""
    active = [state for state in job_states(ledger, jobs) if state.active]
    by_claim: dict[Claim, list[JobState]] = {}
    for state in active:
        by_claim.setdefault(ledger.claims[state.job.id][0], []).append(state)
    slurm_ids = []
    for claim, states in by_claim.items():
        claim.folder.cancel([state.job.id for state in states])  # first, so that none starts or requeues itself
        ids = [state.slurm_id for state in states if state.slurm_id]
        slurm_ids += [ids[0].partition("_")[0]] if len(ids) == len(claim.jobs) else ids
        if claim.after and ids and len(ids) == len(claim.jobs):
            slurm.ask("scancel", f"--name={slurm.judge_name(claim.folder.name)}")
    for start in range(0, len(slurm_ids), _IDS_PER_CALL):
        slurm.ask("scancel", "--quiet", *slurm_ids[start : start + _IDS_PER_CALL])
    deadline = time.monotonic() + _PATIENCE_S
    while any(state.active for state in active) and time.monotonic() < deadline:
        time.sleep(1.0 if slurm_ids else 0.2)
        active = job_states(ledger, [state.job for state in active])
    return active


def retry(ledger: Ledger, jobs: list[JobInfo]) -> Submission:
    by_claim: dict[Claim, set[str]] = {}
    for job in jobs:
        if job.id in ledger.claims:
            by_claim.setdefault(ledger.claims[job.id][0], set()).add(job.id)
    candidates = [claim.folder.read().only(job_ids) for claim, job_ids in by_claim.items()]
    return Submission(ledger, jobs, candidates, RETRIED, Site(ask=True))
