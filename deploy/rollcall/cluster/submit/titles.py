"""Gives batches the titles that their names in Slurm begin with."""

from __future__ import annotations

import dataclasses
import re
from contextlib import suppress

from rollcall.cluster.host.records import Damaged, read_record
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.ledger import Ledger

_LONGEST = 80


def titled(ledger: Ledger, batches: list[Batch]) -> list[Batch]:
    awaited = _awaited_by_old_judges(ledger) if batches else set()
    return [
        dataclasses.replace(batch, title=_title(batch) if awaited.isdisjoint(spec.id for spec in batch.specs) else "")
        for batch in batches
    ]


def _title(batch: Batch) -> str:
    """Names a batch's Slurm array after its first entry, with a count of the others."""
    first, *others = dict.fromkeys(spec.key for spec in batch.specs)
    # Slurm would read a comma as the end of a name.
    return re.sub(r"[^\w.-]", "_", first, flags=re.ASCII).lstrip("-")[:_LONGEST] + (f"+{len(others)}" if others else "")


def _awaited_by_old_judges(ledger: Ledger) -> set[str]:
    """Finds the jobs that a judging job of release 0.1 may still look for. It would take one with a title for lost."""
    awaited: set[str] = set()
    for claim in {claim for claim, _ in ledger.claims.values() if claim.after and claim.executor == "slurm"}:
        with suppress(Damaged, PermissionError):
            if claim.folder.verdict() or "title" in (read_record(claim.folder.record) or {}):
                continue
            if gate := claim.folder.read().after:
                awaited.update(gate.jobs)
    return awaited
