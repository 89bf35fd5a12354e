"""Which of the ledger's jobs are outdated."""

from __future__ import annotations

from collections.abc import Iterable

from rollcall.cluster.ledger import Ledger
from rollcall.cluster.stored_specs import StoredSpecs
from rollcall.sweep.outdated import Present, why_outdated


def outdated_jobs(ledger: Ledger, job_ids: Iterable[str]) -> dict[str, str]:
    """Each with the reason. Inputs are held against the project that the command was given in."""
    specs, store = StoredSpecs(ledger), ledger.store
    present = Present(store.project) if store.project else None
    found = {
        job_id: why_outdated(spec, store.run(job_id), present) for job_id in job_ids if (spec := specs.get(job_id))
    }
    return {job_id: reason for job_id, reason in found.items() if reason}
