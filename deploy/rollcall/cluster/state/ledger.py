"""The ledger has one numbered file for each submission, which never changes.

A submitter decides from the entries that it has read, and then claims the next number. If another took that number
first, it reads on and decides again. So two shells never claim the same job, and no lock can be left behind.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import time
from pathlib import Path

from rollcall.cluster.host.processes import this_process
from rollcall.cluster.host.records import Damaged, Record, create_record, names_in, numbered, numbers_in, read_record
from rollcall.cluster.host.site import Site
from rollcall.cluster.state import entries
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.entries import Claim, JobInfo
from rollcall.cluster.state.names import namings
from rollcall.cluster.state.store import Store
from rollcall.config.team import make_shared
from rollcall.config.users import user_name
from rollcall.spec import UserError
from rollcall.spec.masking import Masker, own_masker


class Ledger:
    def __init__(self, store: Store, read: bool = True) -> None:
        self.store = store
        self.site = Site(ask=True)
        self.sweeps: dict[str, list[str]] = {}
        self.owners: dict[str, int] = {}  # the user id of each sweep's submitter
        self.origins: dict[str, tuple[float, str | None]] = {}  # when each sweep was submitted, and by whom
        self.retries: set[str] = set()  # the sweeps that `retry` made
        self.jobs: dict[str, JobInfo] = {}
        self.claims: dict[str, tuple[Claim, int]] = {}  # a job's newest batch, and its index there
        self.damaged: list[int] = []  # the numbers of the entries that cannot be read
        self._batches: set[str] = set()
        self._count = 0
        self._has_recovered = False
        if read:
            self.read_on()

    def read_on(self) -> None:
        self._read_entries()
        # A batch gets its receipt only after its entry, so one that no entry names even now has lost that.
        unnamed = [BatchFolder(self.store.batches / name) for name in set(names_in(self.store.batches)) - self._batches]
        if unnamed := [folder for folder in unnamed if folder.receipt()]:
            self._read_entries()
        self._recover([folder for folder in unnamed if folder.name not in self._batches])

    @property
    def last_sweep(self) -> str:
        """Names this user's last submission, which a retry is not. One who has made none gets anyone's."""
        if not self.sweeps:
            raise UserError(f"Nothing has been submitted to {self.store.root}. Start with `rollcall submit`.")
        return max(reversed(self.sweeps), key=lambda name: (self.is_own(name), name not in self.retries))

    def claim_of(self, job_id: str) -> Claim | None:
        """Returns the job's newest batch, if it was ever queued."""
        return self.claims[job_id][0] if job_id in self.claims else None

    def masker_of(self, job_id: str) -> Masker:
        """Returns what masks the secrets that the job's runner passes on."""
        return claim.folder.masker if (claim := self.claim_of(job_id)) else own_masker()

    def is_own(self, sweep: str) -> bool:
        return self.owners.get(sweep, os.getuid()) == os.getuid()

    def sweep_of(self, target: str) -> str | None:
        """Returns the sweep that a word such as `sweep-3`, or a name given to one, stands for."""
        if target in self.sweeps:
            return target
        named = namings(self.store, target)
        return next((each.sweep for each in named if self.is_as_named(each.sweep, each.created)), None)

    def is_as_named(self, sweep: str, created: float) -> bool:
        """Says whether the number still belongs to the sweep that was made then. A damaged entry has lost its time."""
        return sweep in self.sweeps and self.origins.get(sweep, (created,))[0] == created

    def entry_path(self, number: int) -> Path:
        return numbered(self.store.ledger, number)

    def append(
        self,
        jobs: list[JobInfo],
        batches: list[tuple[BatchFolder, Batch]],
        cluster: str | None,
        feeder: str | None = None,
        is_retry: bool = False,
    ) -> bool:
        """Adds an entry. Returns False, and claims nothing, if the ledger has grown since it was read.

        `jobs` become a sweep, if there are any. Pending jobs of release 0.1 read the entry too, so only keys at its
        top may be added.
        """
        entry = {
            "created": time.time(),
            "uid": os.getuid(),
            "user": user_name(),
            "cluster": cluster,
            "feeder": feeder,
            "retry": is_retry,
            **({"after_loss": True} if self._has_recovered else {}),  # it may have taken a lost entry's number
            "submitter": this_process(),
            "sweep": [job.id for job in jobs],
            "jobs": [job for job in jobs if job.id not in self.jobs],
            "batches": [
                {"name": folder.name, "executor": batch.runner.executor, "jobs": [spec.id for spec in batch.specs]}
                | ({"after": batch.after.name, "gate_skipped_by": batch.after.skipped_by} if batch.after else {})
                for folder, batch in batches
            ],
        }
        make_shared(self.store.ledger)
        if not create_record(self.entry_path(self._count + 1), entry):
            return False
        self._apply(self._count + 1, entry)
        return True

    def select(self, targets: list[str]) -> list[str]:
        """Returns the ids that sweep names, id prefixes or globs on keys match, or else those of `last_sweep`."""
        return list(dict.fromkeys(job for target in targets or [self.last_sweep] for job in self._matches(target)))

    def _matches(self, target: str) -> list[str]:
        if sweep := self.sweep_of(target):
            return self.sweeps[sweep]
        keys = set(fnmatch.filter({job.key for job in self.jobs.values()}, target))
        if keys:
            return [job.id for job in self.jobs.values() if job.key in keys]
        found = [job_id for job_id in self.jobs if target and job_id.startswith(target)]
        if len(found) > 1:
            raise UserError(f"{target!r} begins {len(found)} job ids, such as {found[0]} and {found[1]}. Give more.")
        if not found:
            raise UserError(
                f"{target!r} is no sweep, job id or entry key in {self.store.root}. The last sweep is "
                f"{self.last_sweep}; `rollcall sweeps` lists the others, and `rollcall status '*'` every job."
            )
        return found

    def _numbers(self) -> list[int]:
        """Lists the entries that have not been read."""
        return [number for number in numbers_in(self.store.ledger) if number > self._count]

    def _read_entries(self) -> None:
        for number in self._numbers():
            try:
                if entry := read_record(self.entry_path(number), entries.ENTRY_SHAPE):
                    self._apply(number, entry)
            except Damaged:
                self._count = number
                self.damaged.append(number)
                self.sweeps[f"sweep-{number}"] = []
                self.owners[f"sweep-{number}"] = self.entry_path(number).stat().st_uid

    def _apply(self, number: int, entry: Record) -> None:
        jobs, claims = entries.contents(self.store, entry)
        self._count = number
        self.jobs.update((job.id, job) for job in jobs)
        if entry["sweep"]:
            name = f"sweep-{number}"
            self.sweeps[name], self.owners[name] = entry["sweep"], entry["uid"]
            self.origins[name] = entry["created"], entry.get("user")
            if entry.get("retry"):
                self.retries.add(name)
        for claim in claims:
            self._batches.add(claim.folder.name)
            self.claims.update((job_id, (claim, index)) for index, job_id in enumerate(claim.jobs))

    def _recover(self, folders: list[BatchFolder]) -> None:
        """Restores the batches that have lost their entry, so that their jobs are not taken for new ones."""
        found = []
        self._has_recovered |= bool(folders)
        for folder in sorted(folders, key=lambda folder: folder.name):
            self._batches.add(folder.name)
            with contextlib.suppress(Damaged, PermissionError):
                jobs, claim = entries.recovered(folder)
                for index, job in enumerate(jobs):
                    self.jobs.setdefault(job.id, job)
                    if job.id not in self.claims or entries.newest(job.id, self.claims[job.id][0], claim) is claim:
                        self.claims[job.id] = (claim, index)
                found += claim.jobs
        # A job is described only in the first entry that has it.
        for claim in {self.claims[job_id][0] for job_id in self.claims.keys() - self.jobs.keys()}:
            with contextlib.suppress(Damaged):
                self.jobs = {job.id: job for job in entries.recovered(claim.folder)[0]} | self.jobs
        found = list(dict.fromkeys(found))
        sweeps = {name: [job for job in its if job in self.jobs] or found for name, its in self.sweeps.items()}
        self.sweeps = {name: its for name, its in ({"recovered": found} | sweeps).items() if its}
