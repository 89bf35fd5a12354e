"""A batch: jobs with equal resources that are handed over together, as one Slurm array or one local queue."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.cluster.processes import host_name
from rollcall.cluster.records import Record, create_record, names_in, read_record, replace_record
from rollcall.cluster.store import Store
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec, UserError


@dataclass(frozen=True)
class Gate:
    name: str  # of its scenario
    rule: dict[str, Any] | None  # the scenario's `gate`
    jobs: list[str]
    skipped_by: str | None = None  # the user who gave --skip-gate

    def with_jobs(self, replacements: Mapping[str, str]) -> Gate:
        return dataclasses.replace(self, jobs=[replacements.get(job_id, job_id) for job_id in self.jobs])


@dataclass(frozen=True)
class Batch:
    """All that its jobs need when they start, whatever has happened to the project since."""

    runner: Runner
    minutes: int
    specs: list[JobSpec]
    images: dict[str, str]  # an entry's image → the reference that is imported
    project: str
    snapshot: str
    sbatch: dict[str, Any]  # options by their long names; empty for a local runner
    after: Gate | None = None

    @property
    def gpus(self) -> int:
        return self.specs[0].gpus

    @property
    def gpu_hours(self) -> float:
        return len(self.specs) * self.gpus * self.minutes / 60

    def only(self, job_ids: set[str]) -> Batch:
        return dataclasses.replace(self, specs=[spec for spec in self.specs if spec.id in job_ids])


class BatchFolder:
    """A batch's files.

    The receipt settles whether the batch counts. The submitter writes it once sbatch has answered, and so does each
    job as it starts; whoever finds the submitter dead writes one that voids the batch. Only the first is kept, so
    a job never runs both here and in the batch that replaced this one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.queue_log = path / "queue.log"  # of the local queue itself
        self.judge = path / "gate"  # the folder of the Slurm job that judges its `after`
        self.store = Store(path.parents[2])

    def write(self, batch: Batch) -> None:
        self.path.mkdir(parents=True)
        fields = vars(batch) | {"runner": vars(batch.runner), "specs": [vars(spec) for spec in batch.specs]}
        replace_record(self.path / "batch.json", fields | {"after": batch.after and vars(batch.after)})

    def read(self) -> Batch:
        fields = read_record(self.path / "batch.json")
        if fields is None:
            raise UserError(f"{self.path}: the record of this submission is gone. Use `rollcall submit` instead.")
        runner = Runner.from_mapping(fields["runner"].pop("name"), fields["runner"])
        fields.update(runner=runner, specs=[JobSpec(**spec) for spec in fields["specs"]])
        fields.update(after=Gate(**fields["after"]) if fields.get("after") else None)
        return Batch(**fields)

    def receipt(self) -> Record | None:
        return read_record(self.path / "receipt.json")

    def confirm(self, slurm_id: str | None) -> bool:
        """Whether the batch counts."""
        return self._settle({"void": False, "slurm_id": slurm_id, "host": host_name()})["void"] is False

    def void(self) -> bool:
        """Whether the batch does not count."""
        return self._settle({"void": True})["void"] is True

    def verdict(self) -> Record | None:
        """Of the gate that the batch waits for."""
        return read_record(self.path / "verdict.json") if "verdict.json" in names_in(self.path) else None

    def record_verdict(self, verdict: Record) -> Record:
        """Only the first is kept, and that one is returned."""
        create_record(self.path / "verdict.json", verdict)
        return self.verdict() or verdict

    def may_start(self) -> bool:
        """For a batch with `after`."""
        return (self.verdict() or {}).get("verdict") in ("pass", "skipped")

    def cancel(self, job_ids: list[str]) -> None:
        number = 0
        while not create_record(self.path / f"cancel-{number}.json", {"jobs": job_ids}):
            number += 1

    def cancelled(self) -> set[str]:
        found: set[str] = set()
        number = 0
        while record := read_record(self.path / f"cancel-{number}.json"):
            found.update(record["jobs"])
            number += 1
        return found

    def executor_log(self, index: int) -> Path:
        """Holds what Slurm or the local queue said about a job, and a crash before the job's own log began."""
        return self.path / f"{index}.log"

    def _settle(self, receipt: Record) -> Record:
        while (kept := self.receipt()) is None:
            if not create_record(self.path / "receipt.json", receipt):
                names_in(self.path)
        return kept
