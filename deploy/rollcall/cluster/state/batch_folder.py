"""A batch's files. Damage to one of them never stops a command, and never lets a job run twice."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from pathlib import Path
from typing import Any

from rollcall.cluster.host.processes import host_name
from rollcall.cluster.host.records import Damaged, Record, create_record, names_in, read_record, replace_record
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec, UserError
from rollcall.spec.masking import Masker
from rollcall.sweep.readers import make_folder, narrowest

_RESUBMIT = "`rollcall submit --rerun-failed` queues its jobs from the configs, and they resume."


class BatchFolder:
    """The receipt settles whether the batch counts.

    The submitter writes it once sbatch has answered, and so does each job as it starts; whoever finds the submitter
    dead writes one that voids the batch. Only the first is kept.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.record = path / "batch.json"
        self.queue_log = path / "queue.log"  # of the local queue itself
        self.judge = path / "gate"  # the folder of the Slurm job that judges its `after`
        self.store = Store(path.parents[2])

    def write(self, batch: Batch, cluster: str | None = None) -> None:
        make_folder(self.path, narrowest(spec.provenance.get("readers") for spec in batch.specs))
        fields = vars(batch) | {"runner": batch.runner.stored(), "specs": [vars(spec) for spec in batch.specs]}
        replace_record(self.record, fields | {"after": batch.after and vars(batch.after), "cluster": cluster})

    def read(self) -> Batch:
        """Another release may have written it, with fields that this one lacks, or without some that it has."""
        try:
            fields = read_record(self.record, {"specs": list, "snapshot": str, "project": str, "minutes": int})
            if fields is None:
                raise Damaged(f"{self.record} is gone.")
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
        """For what no supervisor has masked: Slurm's own logs, and those of release 0.1."""
        try:
            return Masker(os.environ, self.read().runner.env)
        except UserError:
            return Masker(os.environ)

    def receipt(self) -> Record | None:
        """A damaged one counts: a job that has been queued anew since is stopped by the ledger."""
        try:
            return read_record(self.path / "receipt.json", {"void": bool})
        except Damaged:
            return {"void": False}

    def confirm(self, slurm_id: str | None) -> bool:
        """Whether the batch counts."""
        return self._settle({"void": False, "slurm_id": slurm_id, "host": host_name()})["void"] is False

    def void(self) -> bool:
        """Whether the batch does not count."""
        return self._settle({"void": True})["void"] is True

    def verdict(self) -> Record | None:
        """Of the gate that the batch waits for."""
        if "verdict.json" not in names_in(self.path):
            return None
        try:
            return read_record(self.path / "verdict.json", {"verdict": str, "reason": str})
        except Damaged as error:
            return {"verdict": "inconclusive", "reason": str(error)}

    def record_verdict(self, verdict: Record) -> Record:
        """Only the first is kept, and that one is returned."""
        create_record(self.path / "verdict.json", verdict)
        return self.verdict() or verdict

    def may_start(self) -> bool:
        """For a batch with `after`."""
        return (self.verdict() or {}).get("verdict") in ("pass", "skipped")

    def cancel(self, job_ids: list[str], save: bool = False) -> None:
        """The jobs of every release read this before they start or requeue themselves."""
        self.path.mkdir(parents=True, exist_ok=True)
        number = 0
        while not create_record(self.path / f"cancel-{number}.json", {"jobs": job_ids, "save": save}):
            number += 1

    def cancelled(self) -> dict[str, bool]:
        """The cancelled jobs, and whether each may save first."""
        with contextlib.suppress(OSError):  # opening a folder makes NFS forget which names it lacked
            os.close(os.open(self.path, os.O_RDONLY))
        found: dict[str, bool] = {}
        for number in itertools.count():
            if not os.access(path := f"{self.path}/cancel-{number}.json", os.F_OK):
                break
            with contextlib.suppress(Damaged):
                record = read_record(path, {"jobs": list}) or {"jobs": []}
                found |= {job: found.get(job, True) and record.get("save") is True for job in map(str, record["jobs"])}
        return found

    def executor_log(self, index: int) -> Path:
        """Holds what Slurm or the local queue said about a job, and a crash before the job's own log began."""
        return self.path / f"{index}.log"

    def _settle(self, receipt: Record) -> Record:
        while (kept := self.receipt()) is None:
            if not create_record(self.path / "receipt.json", receipt):
                names_in(self.path)
        return kept


def _known(kind: Any, fields: Record) -> Record:
    return {name: value for name, value in fields.items() if name in kind.__dataclass_fields__}
