"""Finds the planned jobs that have a result or are outranked, from the runs folder alone. Slurm is not asked."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.cluster.host.records import names_in
from rollcall.cluster.state.halvings import Halvings
from rollcall.cluster.state.outcomes import has_succeeded, read_attempt
from rollcall.cluster.state.store import Store
from rollcall.config.project import Project
from rollcall.sweep.job import Job


def finished_work(project: Project, jobs: list[Job]) -> dict[str, str | None]:
    """Maps each such job's id to what has changed since its result was made, or to None if nothing has."""
    store = Store.of_project(project.root)
    started, current = {name for name in names_in(store.root) if name[0] != "."}, {job.id for job in jobs}

    def has_result(job_id: str) -> bool:
        return job_id in started and has_succeeded(store.run(job_id), read_attempt(store.run(job_id).root))

    found: dict[str, str | None] = dict.fromkeys(filter(has_result, current))
    found |= dict.fromkeys(_outranked(store, [job for job in jobs if job.spec.provenance.get("halving")]))
    if (rest := [job for job in jobs if job.id not in found]) and started - current:
        from rollcall.cluster.reuse.earlier import matching_work
        from rollcall.cluster.state.ledger import Ledger
        from rollcall.sweep.changes import Comparer

        matches = matching_work(Ledger(store), rest, Comparer(project, updating=False), current)
        taken = set()
        for job_id, earlier, changes in sorted(matches, key=lambda match: (match[2].outdating, bool(match[2].code))):
            if job_id not in found and earlier.id not in taken and has_result(earlier.id):
                found[job_id] = changes.text
                taken.add(earlier.id)
    return found


def _outranked(store: Store, jobs: list[Job]) -> Iterator[str]:
    """Yields the ids of the jobs that a halving has stopped for good.

    A job may yet go on if its `halving` has been edited since, or has gained arms.
    """
    halvings = Halvings(store)
    for job in jobs:
        halving = halvings.of(job.id)
        if not (halving and halving.has_rule(job.spec.provenance["halving"])):
            continue
        if len(job.siblings) <= len(halving.arm_of) and (stop := halving.stop_of(job.id)) and not stop[0].is_void:
            yield job.id
