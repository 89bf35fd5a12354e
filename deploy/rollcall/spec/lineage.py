"""Describes a job's lineage, which is the earlier jobs whose checkpoints or models it goes on from.

A spec's provenance has `parent`, the link that was asked for. As the job starts it gets `lineage`: all links, oldest
first. The host has by then put the parent's files in the job's own folder, so the runner reads no other.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rollcall.spec import JobSpec

How = Literal[
    "extended",  # from a checkpoint that the job would have reached by itself
    "continued",  # from a checkpoint, across an edit that can change the result
    "branched",  # from the checkpoint that `from` names
    "chained",  # from the model that `from` names, with a fresh optimizer and steps of its own
]


@dataclass(frozen=True)
class Link:
    how: How
    job: str  # empty until a scenario's winner is known
    step: int | None = None  # the parent's steps that were done; None until it has ended
    changes: Sequence[str] = ()  # in words
    settings: Sequence[str] = ()  # the names of those that differ
    keeps_evaluations: bool = True  # False where the parent's held-out scores are of another measure

    @property
    def text(self) -> str:
        if self.how == "chained":
            return f"began with the model of {self.job}"
        place = "the end" if self.step is None else f"step {self.step}"
        return f"{self.how} from {place} of {self.job}" + (f" ({'; '.join(self.changes)})" if self.changes else "")


def named_job(text: str) -> tuple[str, int | None] | None:
    """Reads a `from` of the form JOB or JOB@STEP."""
    found = re.fullmatch(r"([0-9a-f]{12})(?:@([0-9]+))?", text)
    return (found[1], int(found[2]) if found[2] else None) if found else None


def parent_of(spec: JobSpec) -> Link | None:
    return Link(**fields) if (fields := spec.provenance.get("parent")) else None


def lineage_of(spec: JobSpec) -> list[Link]:
    return [Link(**fields) for fields in spec.provenance.get("lineage", ())]


def of_own_curve(lineage: Sequence[Link]) -> Sequence[Link]:
    """Returns the links that a job's steps run through, which are those since it last began with a model."""
    return lineage[max((number for number, link in enumerate(lineage, 1) if link.how == "chained"), default=0) :]
