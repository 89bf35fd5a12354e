"""Reads the specs of jobs that were submitted earlier."""

from __future__ import annotations

import contextlib
import functools

from rollcall.cluster.state.ledger import Claim, Ledger
from rollcall.spec import JobSpec, UserError


class StoredSpecs:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._of_batch = functools.cache(self._read_batch)

    def get(self, job_id: str) -> JobSpec | None:
        """Reads a spec from its batch, or else from its run folder. Returns None if both are damaged."""
        claim = self._ledger.claim_of(job_id)
        if claim and (spec := self._of_batch(claim).get(job_id)):
            return spec
        with contextlib.suppress(UserError):
            return JobSpec.read(self._ledger.store.run(job_id).spec)
        return None

    @staticmethod
    def _read_batch(claim: Claim) -> dict[str, JobSpec]:
        with contextlib.suppress(UserError):
            return {spec.id: spec for spec in claim.folder.read().specs}
        return {}
