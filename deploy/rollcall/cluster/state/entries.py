"""Reads the jobs and batches of a ledger entry, and recovers them when the entry is damaged or gone."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollcall.cluster.host.processes import Process
from rollcall.cluster.host.records import Record, read_record
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.outcomes import PROCESS_SHAPE
from rollcall.cluster.state.store import Store
from rollcall.config.users import user_name
from rollcall.spec.lookup import planned_steps
from rollcall.spec.shapes import COUNT, NAME, has_shape, is_time, or_null


def _are_jobs(rows: Any) -> bool:
    """Checks the rows of `JobInfo` column by column, which is several times faster."""
    if not has_shape(rows, [list]) or set(map(len, rows)) - {len(JobInfo._fields)}:
        return False
    ids, keys, labels, steps, works = zip(*rows, strict=True) if rows else [()] * 5
    is_typed = has_shape((ids, keys + labels + works, steps), ([NAME], [str], [int | None]))
    return is_typed and all(each in COUNT for each in set(steps) - {None})


ENTRY_SHAPE = {
    "created": is_time,
    "uid": range(2**32 - 1),
    "submitter": PROCESS_SHAPE,
    "sweep": [NAME],
    "jobs": _are_jobs,
    "batches": [{"name": NAME, "executor": str, "jobs": [NAME], "after?": str | None, "gate_skipped_by?": str | None}],
    "cluster?": str | None,
    "user?": str | None,
    "feeder?": or_null(NAME),
}
_NOBODY: Process = {"host": "", "pid": 0, "birth": None}


class JobInfo(NamedTuple):
    """Describes a job in a ledger entry. Pending jobs of release 0.1 read the ledger, and refuse a longer row."""

    id: str
    key: str
    label: str  # what tells it from the entry's other jobs
    steps: int | None
    work: str  # shared by jobs that differ only in Rollcall's code


@dataclass(frozen=True, eq=False)
class Claim:
    """Describes a batch in a ledger entry."""

    folder: BatchFolder
    executor: str
    jobs: list[str]
    uid: int
    submitter: Process
    created: float
    after: str | None  # the scenario whose gate it waits for
    gate_skipped_by: str | None
    cluster: str | None = None  # Slurm's ClusterName
    user: str | None = None
    feeder: str | None = None  # the name of the feeder that queues its jobs, if a submit limit held them back

    @property
    def is_own(self) -> bool:
        return self.uid == os.getuid()

    @property
    def owner(self) -> str:
        return self.user or user_name(self.uid)


def contents(store: Store, entry: Record) -> tuple[list[JobInfo], list[Claim]]:
    """Returns the jobs and the claims of a ledger entry, which must have `ENTRY_SHAPE`."""
    return [JobInfo(*row) for row in entry["jobs"]], [_claim(store, entry, batch) for batch in entry["batches"]]


def recovered(folder: BatchFolder) -> tuple[list[JobInfo], Claim]:
    """Rebuilds a batch's part of the ledger from the batch's own record, which lacks only the jobs' labels."""
    batch, status = folder.read(), folder.record.stat()
    jobs = [JobInfo(spec.id, spec.key, spec.name, planned_steps(spec.settings), spec.id) for spec in batch.specs]
    after, skipped_by = (batch.after.name, batch.after.skipped_by) if batch.after else (None, None)
    cluster = (read_record(folder.record) or {}).get("cluster")
    ids, executor = [job.id for job in jobs], batch.runner.executor
    return jobs, Claim(folder, executor, ids, status.st_uid, _NOBODY, status.st_mtime, after, skipped_by, cluster)


def newest(job_id: str, *claims: Claim) -> Claim:
    """Picks a job's latest claim when the ledger has lost their order. Requeueing cancels a job in its old batch."""

    def rank(claim: Claim) -> tuple[bool, float]:
        is_void = (claim.folder.receipt() or {}).get("void")
        record = claim.folder.record
        written = record.stat().st_mtime if record.exists() else claim.created
        return not is_void and job_id not in claim.folder.cancelled(), written

    return max(claims, key=rank)


def _claim(store: Store, entry: Record, batch: Record) -> Claim:
    origin = (entry["uid"], entry["submitter"], entry["created"])
    known = (batch["name"], batch["executor"], list(batch["jobs"]))
    gate = (batch.get("after"), batch.get("gate_skipped_by"))
    folder = BatchFolder(store.batches / known[0])
    feeder = entry.get("feeder") if known[1] == "slurm" else None
    return Claim(folder, *known[1:], *origin, *gate, entry.get("cluster"), entry.get("user"), feeder)
