"""Keeps a submission within its GPU-hours, however often its jobs are requeued.

Each attempt is booked at its time limit before it is queued, and gives back what it has not used. Each booking is a
numbered file with the new total, so that of two jobs that want the last hours only one gets them.
"""

from __future__ import annotations

import os
from contextlib import suppress

from rollcall.cluster.host.records import Damaged, Record, create_record, numbered, numbers_in, read_record
from rollcall.cluster.state.store import Store
from rollcall.config.team import make_shared

_SHAPE = {"allowed": int | float, "booked": int | float}
_ROUNDING = 1e-9


class Budget:
    def __init__(self, store: Store, name: str) -> None:
        self.name, self._folder = name, store.budgets / name

    @classmethod
    def open(cls, store: Store, allowed: float, booked: float) -> Budget:
        budget = cls(store, os.urandom(6).hex())
        make_shared(budget._folder)
        create_record(numbered(budget._folder, 1), {"allowed": allowed, "booked": booked})
        return budget

    def book(self, unused: float, wanted: float = 0.0) -> Record | None:
        """Gives back `unused` GPU-hours, and takes `wanted` if they fit. If they do not, it returns the totals."""
        while True:
            number, totals = self._newest()
            if totals is None:  # its files were removed, and with them the limit
                return None
            totals["booked"] -= unused
            fits = not wanted or totals["booked"] + wanted <= totals["allowed"] + _ROUNDING
            totals["booked"] += wanted * fits
            if create_record(numbered(self._folder, number + 1), totals):
                return None if fits else totals

    def _newest(self) -> tuple[int, Record | None]:
        numbers = numbers_in(self._folder)
        for number in reversed(numbers):
            with suppress(Damaged):
                return numbers[-1], read_record(numbered(self._folder, number), _SHAPE)
        return 0, None
