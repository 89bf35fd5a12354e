"""Books one attempt's GPU-hours with its submission's budget."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

from rollcall.cluster.host.records import Record
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.budgets import Budget
from rollcall.cluster.state.failures import Failure, failure
from rollcall.cluster.state.store import Store
from rollcall.evidence.usage import attempts_of
from rollcall.spec import RunFolder


class Charges:
    """Books each attempt but the first, which the submission has. `fields` go into attempt.json, for the next one."""

    def __init__(self, store: Store, batch: Batch) -> None:
        self._budget, self._batch = Budget(store, batch.budget) if batch.budget else None, batch
        self._booked: Literal["this", "next", "none"] = "none"

    @property
    def fields(self) -> Record:
        return {"budget": self._budget.name, "booked": self._booked} if self._budget else {}

    def begin(self, earlier: Record, folder: RunFolder) -> Failure | None:
        """Books this attempt if the last one has not, as after a pause or when Slurm itself has requeued the job."""
        problem = None
        if self._budget and earlier.get("budget") == self._budget.name and earlier.get("booked") != "next":
            before = attempts_of(folder)[-2:-1] if earlier.get("booked") == "this" else []
            problem = self._book(sum(self._batch.minutes * 60 - each.seconds for each in before), again=True)
        self._booked = "none" if problem else "this"
        return problem

    def end(self, unused_s: float, again: bool = False) -> Failure | None:
        """Gives back the time that is left, and books one more attempt if asked to."""
        if self._booked != "this":
            return None
        problem = self._book(unused_s, again)
        self._booked = "next" if again and not problem else "none"
        return problem

    def _book(self, unused_s: float, again: bool) -> Failure | None:
        batch, totals = self._batch, None
        wanted = batch.gpus * batch.minutes / 60 * again
        with suppress(OSError):  # a full disk has its own failure
            totals = self._budget and self._budget.book(batch.gpus * max(unused_s, 0) / 3600, wanted)
        if not totals:
            return None
        return failure(
            "budget",
            f"Going on could take {wanted:,.1f} more GPU-hours. Its submission may take {totals['allowed']:,.1f} by "
            f"the gpu-hour-budget of runner {batch.runner.name}, and has used or queued {totals['booked']:,.1f}.",
        )
