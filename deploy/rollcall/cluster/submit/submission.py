"""Claims exactly the jobs that are missing, whoever else is submitting and wherever an earlier submitter died."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import Record
from rollcall.cluster.host.site import Site
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.entries import Claim
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.submit.cancelling import displace
from rollcall.cluster.submit.exclusion import why_exclusive
from rollcall.cluster.submit.titles import titled
from rollcall.spec import JobSpec, State

WITHOUT_RESULT: frozenset[State] = frozenset(("unsubmitted", "lost", "cancelled", "blocked"))


class Submission:
    """Picks from `candidates`, which hold every job that might be queued, the jobs whose state is `wanted`.

    A job that was cancelled by its id or settings is picked only if it is `asked` for, or if all of `jobs` were.
    """

    def __init__(
        self,
        ledger: Ledger,
        jobs: list[JobInfo],
        candidates: list[Batch],
        wanted: Collection[State],
        site: Site,
        is_retry: bool = False,
        asked: Collection[str] = (),
    ) -> None:
        self._asked, self._revived = asked, set[str]()
        self.ledger, self._candidates, self._wanted, self.site = ledger, candidates, wanted, site
        self.jobs = jobs
        self.replaced: dict[str, str] = {}  # job id → the id of the earlier job that stands in for it
        self.is_held = False  # its Slurm batches are only claimed, for a feeder to queue
        self.is_tended = False  # it gets a feeder even if they are not
        self.feeder: str | None = None  # that feeder's name, once they are
        self.verdict: Record | None = None  # by which the batch that it goes on from has passed its gate
        self.sweep = ""  # its name, once it is claimed
        self._is_sweep, self._is_retry = True, is_retry
        self._look()

    @property
    def batches(self) -> list[Batch]:
        """Returns the batches that would be queued now, split at the site's largest array."""
        missing = {state.job.id for state in self._missing}
        return [part for batch in _gates_first(self._candidates) for part in self._split(batch.only(missing))]

    @property
    def left_alone(self) -> Counter[State]:
        return Counter(state.state for state in with_outdated(self.ledger, self._states) if not self._wants(state))

    @property
    def left_cancelled(self) -> list[JobInfo]:
        return [state.job for state in self._states if state.job.id in self._dropped]

    def amend(self, change: Callable[[Batch], Batch]) -> None:
        self._candidates = [change(batch) for batch in self._candidates]

    def revive(self, job_ids: Collection[str]) -> None:
        """Takes these jobs although they are outranked, since their halving is about to be replaced."""
        self._revived.update(job_ids)
        self._look()

    def substitute(self, stand_ins: dict[str, JobInfo]) -> None:
        self.jobs = [stand_ins.get(job.id, job) for job in self.jobs]
        self.replaced |= {job_id: other.id for job_id, other in stand_ins.items()}
        self._candidates = [
            dataclasses.replace(batch, after=batch.after and batch.after.with_jobs(self.replaced))
            for batch in self._candidates
        ]
        self._look()

    def go_on_from(self, claim: Claim) -> None:
        """Makes this a further part of the claim's submission: it is no new sweep, and it takes the feeder's jobs."""
        self.feeder, self._is_sweep = claim.feeder, False
        self.verdict = claim.folder.verdict() if claim.folder.may_start() else None
        self._look()

    def claim(self) -> list[tuple[BatchFolder, Batch]]:
        """Enters the missing jobs in the ledger. The caller must hand over or withdraw each batch that it gets."""
        while (claimed := self._try_to_claim()) is None:
            self.ledger.read_on()
            self._look()
        return claimed

    def _look(self) -> None:
        self._states: list[JobState] = job_states(self.ledger, self.jobs)
        cancelled = [state.job.id for state in self._states if state.state == "cancelled" or state.stopping]
        dropped = dropped_among(self.ledger, cancelled)
        self._dropped = dropped.difference(self._asked) if len(dropped) < len(self.jobs) else set()
        self._missing = [state for state in self._states if self._wants(state)]

    def _wants(self, state: JobState) -> bool:
        if state.job.id in self._dropped:
            return False
        if state.state == "outranked":
            return state.job.id in self._revived
        if state.state == "pending" and state.awaits_queueing:
            return not self._is_sweep and state.feeder == self.feeder
        if not (self._is_sweep or self.ledger.claims[state.job.id][0].is_own):  # a teammate has just taken it over
            return False
        return ("cancelled" if state.stopping else state.state) in self._wanted

    def _split(self, batch: Batch) -> Iterator[Batch]:
        size = self.site.array_size if batch.specs and batch.runner.executor == "slurm" else len(batch.specs) or 1
        alike: dict[bool, list[JobSpec]] = {}
        for spec in batch.specs:  # an array has one set of options
            alike.setdefault(bool(why_exclusive(spec, batch.runner)), []).append(spec)
        for specs in alike.values():
            for start in range(0, len(specs), size):
                yield dataclasses.replace(batch, specs=specs[start : start + size])

    def _try_to_claim(self) -> list[tuple[BatchFolder, Batch]] | None:
        """Claims the missing jobs, or returns None if the ledger or a batch has changed since it was read."""
        ledger = self.ledger
        if orphans := {state.orphan for state in self._missing if state.orphan}:
            for orphan in orphans:  # a dead submitter's batch must not start once its jobs are claimed anew
                withdraw(orphan.folder, orphan.executor)
            return None
        claimed = [(new_folder(ledger), batch) for batch in titled(ledger, self.batches)]
        sweep = self.jobs if self._is_sweep else []
        self.sweep = self._same_sweep() if sweep else ""
        sweep = [] if self.sweep and (self._is_retry or not claimed) else sweep
        if not (claimed or sweep):
            return []
        on_slurm = [folder.name for folder, batch in claimed if batch.runner.executor == "slurm"]
        cluster = self.site.cluster if on_slurm else None
        feeder = on_slurm[0] if on_slurm and (self.is_held or self.is_tended) else self.feeder
        queued = {spec.id for _, batch in claimed for spec in batch.specs}
        appended = False
        try:
            for folder, batch in claimed:
                folder.write(batch, cluster)
            # Before the entry: whoever comes after it knows only the new batch, and would leave the old one be.
            displace(ledger, [state for state in self._missing if state.job.id in queued])
            appended = ledger.append(sweep, claimed, cluster, feeder, self._is_retry)
        finally:
            for folder, _ in [] if appended else claimed:
                shutil.rmtree(folder.path, ignore_errors=True)
        if not appended:
            return None
        self.feeder = feeder
        self.sweep = next(reversed(ledger.sweeps)) if sweep else self.sweep
        return claimed

    def _same_sweep(self) -> str:
        """Names this user's last sweep if it has just these jobs, or for a retry any sweep that has."""
        ledger, ids = self.ledger, [job.id for job in self.jobs]
        last = [name for name in [ledger.last_sweep] if ledger.is_own(name)] if ledger.sweeps else []
        names = [*last, *reversed(ledger.sweeps)] if self._is_retry else [n for n in last if n not in ledger.retries]
        return next((name for name in names if ledger.sweeps[name] == ids), "")


def dropped_among(ledger: Ledger, job_ids: Collection[str]) -> set[str]:
    """Finds those that were cancelled by their ids or settings, and have not been queued since."""
    of_batch = functools.cache(lambda claim: claim.folder.dropped())
    return {job_id for job_id in job_ids if job_id in ledger.claims and job_id in of_batch(ledger.claims[job_id][0])}


def new_folder(ledger: Ledger) -> BatchFolder:
    return BatchFolder(ledger.store.batches / os.urandom(6).hex())


def _gates_first(batches: list[Batch]) -> list[Batch]:
    """Sorts each batch after those that it waits for, since it needs their Slurm ids."""
    gates = {spec.id: batch.after for batch in batches if batch.after for spec in batch.specs}

    def depth(gate: Gate | None) -> int:
        return 1 + depth(next(filter(None, map(gates.get, gate.jobs)), None)) if gate else 0

    return sorted(batches, key=lambda batch: depth(batch.after))


def withdraw(folder: BatchFolder, executor: str, reason: str | None = None) -> bool:
    """Voids a batch, or returns False if one of its jobs has started. sbatch can time out on a job that it queued."""
    if not folder.void(reason):
        return False
    if executor == "slurm":
        with contextlib.suppress(slurm.SlurmError):  # a job that stays behind ends as soon as it starts
            slurm.cancel(folder.slurm_name(), None)
    return True
