"""Reads only those entries of a long ledger that bear on some jobs, for commands that change nothing.

It reads from the newest entry back to the one that first had the jobs. Whatever looks amiss on the way is left to the
whole ledger, which alone can recover from damage.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from rollcall.cluster.host.records import Damaged, Record, names_in, read_record
from rollcall.cluster.state.entries import ENTRY_SHAPE
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.names import namings
from rollcall.cluster.state.store import Store

FEW_ENTRIES = 200  # which take no time to read


class _NeedsWholeLedger(Exception):
    pass


def ledger_for(store: Store, targets: Sequence[str], last_sweeps: int = 0) -> Ledger:
    """Returns a ledger that knows all about the jobs of `targets`, or of the `last_sweeps`, and maybe no others."""
    excerpt = Excerpt(store)
    try:
        return excerpt.of(targets, last_sweeps)
    except (_NeedsWholeLedger, Damaged, LookupError, TypeError, AttributeError):
        return Ledger(store)


class Excerpt(Ledger):
    def __init__(self, store: Store) -> None:
        super().__init__(store, read=False)
        numbers = self._numbers()
        self._newest = numbers[-1] if len(numbers) > FEW_ENTRIES else 0

    def read_on(self) -> None:
        self._read_entries()

    def of(self, targets: Sequence[str], last_sweeps: int) -> Excerpt:
        if not self._newest or self._has_lost_an_entry():
            raise _NeedsWholeLedger
        kept, prefixes = self._sweeps(targets, last_sweeps)
        ids = {job_id for entry in kept.values() for job_id in entry["sweep"]}
        ids.update(each for each in prefixes if len(each) == 12)
        begin = tuple(each for each in prefixes if len(each) < 12)
        undescribed = set(ids)
        for number, entry in self._backwards():
            its = [*entry["sweep"], *(job_id for batch in entry["batches"] for job_id in batch["jobs"])]
            if not ids.isdisjoint(its) or (begin and any(job_id.startswith(begin) for job_id in its)):
                kept[number] = entry
                undescribed.difference_update(row[0] for row in entry["jobs"])
            if not (undescribed or begin):
                break
        for number in sorted(kept):
            self._apply(number, kept[number])
        self._count = self._newest
        if undescribed or not all(any(job.startswith(each) for job in self.jobs) for each in begin):
            raise _NeedsWholeLedger
        return self

    def _sweeps(self, targets: Sequence[str], last_sweeps: int) -> tuple[dict[int, Record], list[str]]:
        """Returns the entries of the sweeps that are asked for, and the job ids or their beginnings."""
        sweeps = ((number, entry) for number, entry in self._backwards() if entry["sweep"])
        if not (targets or last_sweeps):
            sweeps = (each for each in sweeps if each[1]["uid"] == os.getuid() and not each[1].get("retry"))
        found, prefixes = {} if targets else dict(itertools.islice(sweeps, last_sweeps or 1)), []
        for target in targets:
            for word in [each.sweep for each in namings(self.store, target)] or [target]:
                if number := re.fullmatch(r"sweep-([1-9]\d{0,17})", word):
                    found[int(number[1])] = self._entry(int(number[1]))
                elif re.fullmatch(r"[0-9a-f]{1,12}", word):
                    prefixes.append(word)
                else:
                    raise _NeedsWholeLedger
        if not (found or prefixes) or not all(entry["sweep"] for entry in found.values()):
            raise _NeedsWholeLedger
        return found, prefixes

    def _backwards(self) -> Iterator[tuple[int, Record]]:
        return ((number, self._entry(number)) for number in range(self._newest, 0, -1))

    def _entry(self, number: int) -> Record:
        entry = read_record(f"{self.store.ledger}/{number:08}.json", ENTRY_SHAPE)
        if entry is None or number > self._newest or entry.get("after_loss"):
            raise _NeedsWholeLedger
        return entry

    def _has_lost_an_entry(self) -> bool:
        """Detects the removal of the newest entries. That leaves no gap, but batches younger than every entry."""
        batches, written = self.store.batches, self.entry_path(self._newest).stat().st_mtime
        if not batches.exists() or batches.stat().st_mtime <= written:
            return False
        for name in set(names_in(batches)).difference(each["name"] for each in self._entry(self._newest)["batches"]):
            record = f"{batches}/{name}/batch.json"
            if os.access(record, os.F_OK) and os.stat(record).st_mtime > written:  # noqa: PTH116 - a Path costs more
                return True
        return False
