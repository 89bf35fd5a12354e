"""Describes submitted jobs for the Python API."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollcall.cluster.state.failures import Failure
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.states import JobState
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.evidence.symptoms import symptoms_in
from rollcall.fit.symptoms import Episode
from rollcall.spec import RunFolder, State


@dataclass(frozen=True)
class Result:
    """Describes a submitted job as it was when it was read, finished or not."""

    id: str
    key: str
    label: str  # the settings that tell it from the other jobs of its entry
    state: State
    step: int  # the number of steps done
    reward: float | None  # the mean of the last step
    reason: str | None  # why it waits, or why it is outdated
    failure: Failure | None
    summary: dict[str, Any] | None  # present once it has succeeded
    folder: Path
    settings: dict[str, Any] | None = field(repr=False)  # None where its spec cannot be read

    def metrics(self) -> list[dict[str, Any]]:
        """Reads the rows of metrics.jsonl that have been written so far."""
        return RunFolder(self.folder).read_metrics()

    def symptoms(self) -> list[Episode]:
        """Reads the symptoms that the job has had so far."""
        return symptoms_in(self.folder)


def results_of(ledger: Ledger, states: list[JobState]) -> list[Result]:
    specs = StoredSpecs(ledger)
    return [
        Result(
            id=each.job.id,
            key=each.job.key,
            label=each.job.label,
            state=each.state,
            step=each.step,
            reward=each.reward,
            reason=each.reason,
            failure=each.failure,
            summary=each.summary,
            folder=ledger.store.run(each.job.id).root,
            settings=spec.settings if (spec := specs.get(each.job.id)) else None,
        )
        for each in with_outdated(ledger, states)
    ]
