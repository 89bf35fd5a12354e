"""Queues jobs again as they were submitted."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from pathlib import Path

from rollcall.cluster.host.records import Damaged
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.entries import Claim, JobInfo
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import job_states
from rollcall.cluster.submit.job_readers import JobReaders
from rollcall.cluster.submit.relocation import relocated
from rollcall.cluster.submit.submission import WITHOUT_RESULT, Submission
from rollcall.registry.resolved import Resolved
from rollcall.spec import State, UserError
from rollcall.spec.uncopied import check_unchanged

RETRIED: frozenset[State] = WITHOUT_RESULT | {"failed"}


def retry(
    ledger: Ledger,
    jobs: list[JobInfo],
    project: Path | None,
    wanted: Collection[State] = RETRIED,
    asked: Collection[str] = (),
) -> tuple[Submission, list[str]]:
    """Returns a submission of the stored jobs whose state is `wanted`, and the reasons why it leaves some out."""
    by_claim: dict[Claim | None, list[JobInfo]] = {}
    for job in jobs:
        by_claim.setdefault(ledger.claim_of(job.id), []).append(job)
    candidates, problems = [], []
    for claim, its in by_claim.items():
        try:
            batch = _stored(claim, its)
            batch = relocated(batch, ledger.store, project or Path(batch.project))
            readers = JobReaders(ledger.store.root, Resolved(Path(batch.project), {}))
            candidates.append(dataclasses.replace(batch, specs=[readers.stored(spec) for spec in batch.specs]))
        except Damaged as error:
            if stuck := [state.job.id for state in job_states(ledger, its) if state.state in wanted]:
                problems.append(f"{_named(stuck)}: {error}")
    submission = Submission(ledger, jobs, candidates, wanted, ledger.site, is_retry=True, asked=asked)
    if doomed := _with_changed_inputs(ledger, submission.batches):
        problems += [f"{_named(ids)}: {cause}" for cause, ids in doomed.items()]
        sound = {job.id for job in jobs}.difference(*doomed.values())
        candidates = [batch.only(sound) for batch in candidates]
        submission = Submission(ledger, jobs, candidates, wanted, ledger.site, is_retry=True, asked=asked)
    return submission, problems


def _with_changed_inputs(ledger: Ledger, batches: list[Batch]) -> dict[str, list[str]]:
    """Returns the ids of the jobs that would stop as they start, grouped by the cause."""
    found: dict[str, list[str]] = {}
    for spec in (spec for batch in batches for spec in batch.specs):
        try:
            check_unchanged(spec, ledger.store.run(spec.id))
        except UserError as error:
            found.setdefault(str(error), []).append(spec.id)
    return found


def _named(ids: list[str]) -> str:
    return f"{ids[0]}{f' and {len(ids) - 1:,} more' if ids[1:] else ''}"


def _stored(claim: Claim | None, jobs: list[JobInfo]) -> Batch:
    if claim is None:
        raise Damaged("no submission of it is on record. `rollcall submit --rerun-failed` queues it, and it resumes.")
    return claim.folder.read().only({job.id for job in jobs})
