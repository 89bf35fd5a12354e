"""Finds which of the ledger's jobs are outdated."""

from __future__ import annotations

import dataclasses

from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import JobState
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.sweep.outdated import Present, why_outdated
from rollcall.wording import printable


def with_outdated(ledger: Ledger, states: list[JobState]) -> list[JobState]:
    """Marks as `outdated` the succeeded jobs that a corrected fault, or a change in the store's project, touches."""
    specs, store = StoredSpecs(ledger), ledger.store
    present = Present(store.project) if store.project else None

    def judged(state: JobState) -> JobState:
        spec = specs.get(state.job.id) if state.state == "succeeded" else None
        reason = spec and why_outdated(spec, store.run(state.job.id), present)
        return dataclasses.replace(state, state="outdated", reason=printable(reason)) if reason else state

    return [*map(judged, states)]
