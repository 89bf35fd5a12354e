"""The ledger: one numbered file for each submission, never changed.

A submitter decides from the entries that it has read, and then claims the next number. If another took that number
first, it reads on and decides again. So two shells never claim the same job, and no lock can be left behind.
"""

from __future__ import annotations

import fnmatch
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from rollcall.cluster.batch import Batch, BatchFolder
from rollcall.cluster.processes import Process, this_process
from rollcall.cluster.records import Record, create_record, names_in, read_record
from rollcall.cluster.store import Store
from rollcall.spec import UserError


class JobInfo(NamedTuple):
    id: str
    key: str
    label: str  # what tells it from the entry's other jobs
    steps: int | None
    work: str  # shared by jobs that differ only in Rollcall's code


@dataclass(frozen=True, eq=False)
class Claim:
    """A batch, as the ledger knows it."""

    folder: BatchFolder
    executor: str
    jobs: list[str]
    uid: int
    submitter: Process
    created: float
    after: str | None  # the scenario whose gate it waits for
    gate_skipped_by: str | None


class Ledger:
    def __init__(self, store: Store, read: bool = True) -> None:
        self.store = store
        self.sweeps: dict[str, list[str]] = {}
        self.jobs: dict[str, JobInfo] = {}
        self.claims: dict[str, tuple[Claim, int]] = {}  # a job's newest batch, and its index there
        self._count = 0
        if read:
            self.read_on()

    def read_on(self) -> None:
        for name in sorted(names_in(self.store.ledger)):
            stem = name.removesuffix(".json")
            if stem.isdigit() and int(stem) > self._count and (entry := read_record(self.store.ledger / name)):
                self._apply(int(stem), entry)

    @property
    def last_sweep(self) -> str:
        if not self.sweeps:
            raise UserError(f"Nothing has been submitted to {self.store.root}. Start with `rollcall submit`.")
        return next(reversed(self.sweeps))

    def append(self, jobs: list[JobInfo], batches: list[tuple[BatchFolder, Batch]]) -> bool:
        """False if the ledger has grown since it was read; nothing is then claimed."""
        entry = {
            "created": time.time(),
            "uid": os.getuid(),
            "submitter": this_process(),
            "sweep": [job.id for job in jobs],
            "jobs": [job for job in jobs if job.id not in self.jobs],
            "batches": [
                {"name": folder.name, "executor": batch.runner.executor, "jobs": [spec.id for spec in batch.specs]}
                | ({"after": batch.after.name, "gate_skipped_by": batch.after.skipped_by} if batch.after else {})
                for folder, batch in batches
            ],
        }
        self.store.ledger.mkdir(parents=True, exist_ok=True)
        if not create_record(self.store.ledger / f"{self._count + 1:08}.json", entry):
            return False
        self._apply(self._count + 1, entry)
        return True

    def select(self, targets: list[str]) -> list[str]:
        """The jobs that sweep names, beginnings of job ids or globs on keys mean. By default, the last sweep's."""
        return list(dict.fromkeys(job for target in targets or [self.last_sweep] for job in self._matches(target)))

    def _matches(self, target: str) -> list[str]:
        if target in self.sweeps:
            return self.sweeps[target]
        keys = set(fnmatch.filter({job.key for job in self.jobs.values()}, target))
        if keys:
            return [job.id for job in self.jobs.values() if job.key in keys]
        found = [job_id for job_id in self.jobs if target and job_id.startswith(target)]
        if len(found) > 1:
            raise UserError(f"{target!r} begins {len(found)} job ids, such as {found[0]} and {found[1]}. Give more.")
        if not found:
            raise UserError(
                f"{target!r} is no sweep, job id or entry key in {self.store.root}. The last sweep is "
                f"{self.last_sweep}; `rollcall status '*'` lists every job."
            )
        return found

    def _apply(self, number: int, entry: Record) -> None:
        self._count = number
        self.jobs.update((job[0], JobInfo(*job)) for job in entry["jobs"])
        self.sweeps[f"sweep-{number}"] = [job_id for job_id in entry["sweep"] if job_id in self.jobs]
        for batch in entry["batches"]:
            folder = BatchFolder(self.store.batches / batch["name"])
            origin = (entry["uid"], entry["submitter"], entry["created"])
            gate = (batch.get("after"), batch.get("gate_skipped_by"))
            claim = Claim(folder, batch["executor"], batch["jobs"], *origin, *gate)
            self.claims.update((job_id, (claim, index)) for index, job_id in enumerate(claim.jobs))
