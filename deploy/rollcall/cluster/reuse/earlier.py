"""Finds the finished, queued or checkpointed work that new jobs would repeat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from rollcall.cluster.host.records import names_in
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.spec.lookup import planned_steps
from rollcall.sweep.changes import Changes, Comparer, works_of
from rollcall.sweep.identity import PARENT, WORK_PREFIX, Identity
from rollcall.sweep.job import Job


@dataclass(frozen=True)
class Earlier:
    state: JobState
    changes: Changes
    is_continued: bool  # across an edit, so that it is no run from the start

    @property
    def is_stopped(self) -> bool:
        """Returns whether the job has ended unfinished, so that `retry` would resume it."""
        return not self.state.active and self.state.state != "succeeded"


def matching_work(
    ledger: Ledger, jobs: list[Job], comparer: Comparer, current: Collection[str]
) -> list[tuple[str, JobInfo, Changes]]:
    """Pairs each job's id with the earlier jobs, in any state, that did its work. No `current` job is a match."""
    by_work: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        by_work[job.identity.work].append(job)
    specs, store = StoredSpecs(ledger), ledger.store
    # A row's `work` spares us most specs. Rows of other versions, and folders that have outlived the ledger, have none.
    ids = [each.id for each in ledger.jobs.values() if each.work in by_work or not each.work.startswith(WORK_PREFIX)]
    ids += [name for name in names_in(store.root) if name not in ledger.jobs]
    pairs: list[tuple[str, JobInfo, Changes]] = []
    for old in reversed(ids) if jobs else ():
        if old in current or not (spec := specs.get(old)) or spec.id != old:
            continue
        for job in (job for work in works_of(spec) for job in by_work.get(work, ())):
            if changes := comparer.changes(spec, store.run(old), job.identity):
                unlisted = JobInfo(old, spec.key, spec.name, planned_steps(spec.settings), Identity.of(spec).work)
                pairs.append((job.id, ledger.jobs.get(old, unlisted), changes))
    return pairs


def earlier_work(
    ledger: Ledger, jobs: list[Job], comparer: Comparer, current: Collection[str]
) -> dict[str, list[Earlier]]:
    """Maps each job's id to the work that it would repeat, best match first."""
    pairs, store = matching_work(ledger, jobs, comparer, current), ledger.store
    infos = list({info.id: info for _, info, _ in pairs}.values())
    states = {state.job.id: state for state in job_states(ledger, infos)} if infos else {}
    found: dict[str, list[Earlier]] = defaultdict(list)
    specs = StoredSpecs(ledger)
    for job_id, info, changes in pairs:
        spec = specs.get(info.id)
        earlier = Earlier(states[info.id], changes, bool(spec and PARENT in Identity.of(spec).names))
        if not earlier.is_stopped or any(store.run(info.id).checkpoints.glob("step-*")):
            found[job_id].append(earlier)
    return {job_id: sorted(its, key=_rank) for job_id, its in found.items()}


def _rank(earlier: Earlier) -> tuple[bool, ...]:
    return earlier.changes.outdating, earlier.is_stopped, bool(earlier.changes.code), earlier.state.active
