"""Reads and writes a batch's files. Damage to one of them never stops a command, and never lets a job run twice."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rollcall.cluster.host import slurm
from rollcall.cluster.host.processes import host_name
from rollcall.cluster.host.records import Damaged, Record, create_record, names_in, read_record, replace_record
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.config.team import make_shared
from rollcall.spec import JobSpec, UserError
from rollcall.spec.masking import Masker
from rollcall.spec.shapes import COUNT, NAME, or_null
from rollcall.spec.spec_shape import SPEC_SHAPE
from rollcall.sweep.readers import make_folder, narrowest

_RESUBMIT = "`rollcall submit --rerun-failed` queues its jobs from the configs, and they resume."
_BATCH = {
    "specs": [SPEC_SHAPE],
    "runner": {"name": str, "executor": str, "env?": [str]},
    "after?": or_null({"name": str, "rule": dict | None, "jobs": [NAME], "skipped_by?": str | None}),
    "minutes": COUNT,
    "budget?": or_null(NAME),
    "cluster?": str | None,
    **{"snapshot": str, "project": str, "title?": str, "images": dict, "sbatch": dict},
}


class BatchFolder:
    """Gives access to one batch's files. Its receipt settles whether the batch is valid.

    The submitter writes it once sbatch has answered, and so does each job as it starts; whoever finds the submitter
    dead writes one that voids the batch. Only the first receipt is kept.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.record = path / "batch.json"
        self.queue_log = path / "queue.log"  # of the local queue itself
        self.judge = path / "gate"  # the folder of the Slurm job that judges its `after`
        self.feeder = path / "feeder"  # that of the job that queues what a submit limit holds back
        self.end_log = path / "sweep-end.log"  # of the runner's `on-sweep-end`
        self.store = Store(path.parents[2])

    def write(self, batch: Batch, cluster: str | None = None) -> None:
        make_folder(self.path, narrowest(spec.provenance.get("readers") for spec in batch.specs))
        fields = vars(batch) | {"runner": batch.runner.stored(), "specs": [vars(spec) for spec in batch.specs]}
        replace_record(self.record, fields | {"after": batch.after and vars(batch.after), "cluster": cluster})

    def read(self) -> Batch:
        """Reads the batch. Another release may have written it, with more or fewer fields than this one has."""
        try:
            fields = read_record(self.record, _BATCH)
            if not (fields and fields["specs"]):
                raise Damaged(f"{self.record} {'has no job' if fields else 'is gone'}.")
            fields["runner"] = Runner(fields["runner"]["name"], fields["runner"])
            fields["specs"] = [JobSpec(**_known(JobSpec, spec)) for spec in fields["specs"]]
            fields["after"] = Gate(**_known(Gate, fields["after"])) if fields.get("after") else None
            return Batch(**_known(Batch, fields))
        except Damaged as error:
            raise Damaged(f"{error} {_RESUBMIT}") from error
        except (KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{self.record}: cannot be read ({error!r}). {_RESUBMIT}") from error

    @functools.cached_property
    def masker(self) -> Masker:
        """Masks secrets in the logs that no supervisor has masked: Slurm's own, and those of release 0.1."""
        try:
            return Masker(os.environ, self.read().runner.env)
        except UserError:
            return Masker(os.environ)

    def slurm_name(self) -> str:
        with contextlib.suppress(Damaged):
            if record := read_record(self.record):
                return slurm.job_name(self.name, record.get("title", ""))
        listed = (job.name for job in slurm.own_jobs() if slurm.batch_of(job.name) == self.name)
        return next(listed, slurm.job_name(self.name))

    def receipt(self) -> Record | None:
        """Reads the receipt. A damaged one is valid, since the ledger stops any job that was queued anew."""
        try:
            return read_record(self.path / "receipt.json", {"void": bool})
        except Damaged:
            return {"void": False}

    def confirm(self, slurm_id: str | None) -> bool:
        """Marks the batch as valid unless it is void already. Returns whether it is valid."""
        return self._settle({"void": False, "slurm_id": slurm_id, "host": host_name()})["void"] is False

    def void(self, reason: str | None = None) -> bool:
        """Marks the batch as void unless it is confirmed already. Returns whether it is void."""
        return self._settle({"void": True, "reason": reason and self.masker.text(reason)})["void"] is True

    def verdict(self) -> Record | None:
        """Returns the verdict of the gate that the batch waits for, once there is one."""
        if "verdict.json" not in names_in(self.path):
            return None
        try:
            return read_record(self.path / "verdict.json", {"verdict": str, "reason": str, "jobs?": [NAME]})
        except Damaged as error:
            return {"verdict": "inconclusive", "reason": str(error)}

    def record_verdict(self, verdict: Record) -> Record:
        """Records a verdict unless there is one already. Returns the one that is kept."""
        create_record(self.path / "verdict.json", verdict)
        return self.verdict() or verdict

    def may_start(self) -> bool:
        """Returns whether the gate that the batch waits for has passed or was skipped."""
        return (self.verdict() or {}).get("verdict") in ("pass", "skipped")

    def cancel(self, job_ids: list[str], save: bool = False, dropped: Collection[str] = ()) -> None:
        """Records a cancellation, which the jobs of every release read before they start or requeue themselves."""
        make_shared(self.path)
        number, record = 0, {"jobs": job_ids, "save": save, "dropped": [each for each in job_ids if each in dropped]}
        while not create_record(self.path / f"cancel-{number}.json", record):
            number += 1

    def cancelled(self) -> dict[str, bool]:
        """Returns the cancelled jobs' ids, and for each whether it may save first."""
        found: dict[str, bool] = {}
        for record in self._cancellations():
            found |= {job: found.get(job, True) and record.get("save") is True for job in map(str, record["jobs"])}
        return found

    def dropped(self) -> set[str]:
        """Returns the jobs that were cancelled by their ids or settings. They stay so until they are asked for."""
        listed = (record.get("dropped") for record in self._cancellations())
        return {str(job_id) for ids in listed if isinstance(ids, list) for job_id in ids}

    def executor_log(self, index: int) -> Path:
        """Returns the path of the scheduler's log, which also shows a crash before the job's own log began."""
        return self.path / f"{index}.log"

    def _cancellations(self) -> list[Record]:
        with contextlib.suppress(OSError):  # opening a folder makes NFS forget which names it lacked
            os.close(os.open(self.path, os.O_RDONLY))
        records = []
        for number in itertools.count():
            if not os.access(path := f"{self.path}/cancel-{number}.json", os.F_OK):
                break
            with contextlib.suppress(Damaged):
                records.append(read_record(path, {"jobs": list}) or {"jobs": []})
        return records

    def _settle(self, receipt: Record) -> Record:
        while (kept := self.receipt()) is None:
            if not create_record(self.path / "receipt.json", receipt):
                names_in(self.path)
        return kept


def _known(kind: Any, fields: Record) -> Record:
    return {name: value for name, value in fields.items() if name in kind.__dataclass_fields__}
