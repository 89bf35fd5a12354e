"""Builds the parts that `rl` and `sft` jobs share, for a first start or for a resume."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.inputs import Inputs
from rollcall_runner.rl.progress import Progress
from rollcall_runner.rl.sample_files import SampleFiles
from rollcall_runner.rl.start import as_inherited, find_start
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rl.workload import Workload
from rollcall_runner.rollout.placement import Placement
from rollcall_runner.rollout.start import estimate_memory
from rollcall_runner.runtime.hardware import DTYPES, usable_precision
from rollcall_runner.runtime.interrupts import TimeWarning
from rollcall_runner.runtime.team import Team
from rollcall_runner.telemetry.monitor import Monitor
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.trainer import Trainer


class SetUp:
    """Finds the checkpoint and the precision that a job starts with, and builds the parts that depend on them."""

    def __init__(self, spec: JobSpec, folder: RunFolder, team: Team) -> None:
        self._folder, self._team, self._started = folder, team, time.monotonic()
        self.start, self.parent = find_start(spec, folder, team)
        self._precision = (
            self.start.precision if self.start else team.on_first(lambda: usable_precision(spec.precision, team.device))
        )
        self.dtype = DTYPES[self._precision]

    def fit_to(self, spec: JobSpec, work: Workload | Inputs) -> JobSpec:
        """Fits a parent's checkpoint to the data, and returns the spec with the steps that `epochs` left open."""
        if self.start and self.parent:
            self.start = as_inherited(self.start, self.parent, work)
        return replace(spec, settings=spec.settings | {"steps": work.steps})

    def step_log(self, monitor: Monitor, samples: SampleFiles | None = None) -> StepLog:
        step_log = StepLog(self._team, self._folder, self.start, monitor, samples)
        if self.parent and not self.parent.keeps_evaluations:
            step_log.drop_evaluations()
        return step_log

    def checkpoints(self, settings: RlSettings, model: Path) -> Checkpoints:
        interval, minutes, keep = settings.save_interval, settings.save_minutes, settings.keep_checkpoints
        memory, spare = estimate_memory(self._team, settings, self.dtype, model), 0.0
        if memory and not memory.offloads and settings.optimizer != "cpu-adam":  # Those hold their state on the host.
            spare = memory.gpu_bytes - max(sum(terms.values()) for terms in memory.phases().values())
        return Checkpoints(self._folder.checkpoints, interval, self._precision, minutes, keep, spare)

    def progress(
        self,
        trainer: Trainer | None,
        placement: Placement,
        checkpoints: Checkpoints,
        step_log: StepLog,
        time_warning: TimeWarning,
    ) -> Progress:
        resumed = (self.start.steps_done, self.start.evaluated, self.start.stream) if self.start else ()
        return Progress(self._team, trainer, placement, checkpoints, step_log, time_warning, *resumed)

    def how_it_ran(self) -> dict[str, Any]:
        """Returns the fields that every job's summary has."""
        return {"precision": self._precision, "seconds": round(time.monotonic() - self._started, 1)}

    def how_it_trained(self, trainer: Trainer, settings: RlSettings, model: Path) -> dict[str, Any]:
        """Returns the fields that the summary of every job with a trainer has."""
        memory = estimate_memory(self._team, settings, self.dtype, model)
        return {
            **({"peak_vram_estimate_bytes": round(sum(memory.trainer().values()))} if memory else {}),
            **self.how_it_ran(),
            "logp_backend": trainer.logp_backend,
            "checkpoint": str(self._folder.export),
        }
