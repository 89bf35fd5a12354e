"""Runs a job's commands on its node, and passes on the requests to save or to stop."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import TypeVar

from rollcall.cluster.host import slurm
from rollcall.cluster.host.children import Command, run_to_the_end
from rollcall.cluster.host.tails import last_metrics
from rollcall.cluster.node.deadline import REQUEUE_S, base_warning_s, warning_s
from rollcall.cluster.state.model_files import weight_bytes
from rollcall.spec import JobSpec, RunFolder

_ESTIMATE_EVERY_S = 10
_CANCEL_CHECK_EVERY_S = 2  # in Slurm, where a thousand jobs may ask one file server
_ASK_AGAIN_S = 5  # a container that is still starting ignores the request
_PAUSES_S = (1, 2)  # before Slurm is asked again; little time is left
T = TypeVar("T")


class Stopped(Exception):
    """The job was cancelled, or Slurm is taking its node."""


class OutOfTime(Exception):
    """The job must give up its allocation now, saved or not."""


def insist(command: Callable[[], T]) -> T:
    """Repeats a Slurm command that fails, since a job's future hangs on it."""
    for pause_s in _PAUSES_S:
        with suppress(slurm.SlurmError):
            return command()
        time.sleep(pause_s)
    return command()


class Supervisor:
    """Runs a job's commands within its time limit. `minutes` is Slurm's limit, or None for a local job.

    `cancellation` gives None, or for a cancelled job whether it may save first. It may also end the work by raising.
    """

    def __init__(
        self, spec: JobSpec, folder: RunFolder, log: Path, minutes: int | None, cancellation: Callable[[], bool | None]
    ) -> None:
        self.warned = False
        self.watchdog: Callable[[], None] | None = None  # called twice a second; it ends the work by raising
        self._spec, self._folder, self._log, self._minutes = spec, folder, log, minutes
        self._cancellation = cancellation
        self._terminated = self._was_terminated = self._is_saving = False
        self._end = math.inf
        self._warning_s = self._slowest_step_s = 0.0
        self._next_estimate = self._next_request = self._next_cancel_check = 0.0
        if minutes:
            self._end = float(os.environ.get("SLURM_JOB_END_TIME") or time.time() + minutes * 60)
            self._warning_s = base_warning_s(minutes)
        # These replace submitit's handlers, which ignore SIGTERM and tell no child of the warning.
        for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._receive)
        signal.signal(signal.SIGCONT, signal.SIG_DFL)

    def note(self, text: str) -> None:
        with suppress(OSError), self._log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"{time.strftime('%H:%M:%S')} rollcall: {text}\n")

    @property
    def left_s(self) -> float:
        return self._end - time.time() if self._minutes else 0.0

    def pause(self) -> None:
        time.sleep(0.5)
        self._check(can_save=False)
        self._run_watchdog()

    def execute(self, command: Command, can_save: bool = False) -> tuple[int, str]:
        def has_stepped() -> bool:
            return last_metrics(self._folder.metrics) != first_row

        def watch(process: subprocess.Popen[bytes]) -> None:
            self._check(can_save, has_stepped)
            self._run_watchdog()
            if self.warned and time.monotonic() >= self._next_request:
                if not self._next_request:
                    self.note("asking the runner to save and stop")
                # A runner that has made a step hears it. One more could kill pyxis as it removes the container.
                self._next_request = math.inf if has_stepped() else time.monotonic() + _ASK_AGAIN_S
                process.send_signal(signal.SIGUSR2)

        self._check(can_save=False)
        first_row = last_metrics(self._folder.metrics)
        status, output = run_to_the_end(command, Path(self._spec.project_dir), self._log, watch)
        if status:
            self._next_cancel_check = 0.0
            self._check(can_save, has_stepped)  # a signal may have reached the command before we noticed it
        return status, output

    def may_go_on(self) -> bool:
        """Returns whether the job may be requeued. Requeueing one that is being cancelled would revive it."""
        if self._cancellation() is not None:
            return False
        try:
            return self._minutes is None or insist(slurm.own_state) == "RUNNING"
        except slurm.SlurmError:
            return not self._was_terminated  # scancel would have sent SIGTERM

    def _run_watchdog(self) -> None:
        if self.watchdog:
            self.watchdog()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGUSR2:
            self.warned = True
        else:
            self._terminated = self._was_terminated = True

    def _check(self, can_save: bool, has_stepped: Callable[[], bool] = lambda: False) -> None:
        if self._terminated:
            self._terminated = False
            if self._minutes is None or not self.may_go_on():
                raise Stopped
            self.warned = True  # still running after a SIGTERM: this is the grace time before a preemption
        if time.monotonic() >= self._next_cancel_check:
            self._next_cancel_check = time.monotonic() + (_CANCEL_CHECK_EVERY_S if self._minutes else 0)
            if (may_save := self._cancellation()) is not None and not self._is_saving:
                self._is_saving = can_save and self._spec.setting("save-interval") != 0 and has_stepped()
            if may_save is not None and not (may_save and self._is_saving):
                raise Stopped
            self.warned = self.warned or self._is_saving
        left = self._end - time.time()
        self.warned = self.warned or left <= self._warning()
        if left <= REQUEUE_S or (self.warned and not can_save):
            raise OutOfTime

    def _warning(self) -> float:
        if self._minutes and time.monotonic() > self._next_estimate:
            row = last_metrics(self._folder.metrics)
            self._next_estimate = time.monotonic() + (_ESTIMATE_EVERY_S if row else 1)
            if row:
                self._slowest_step_s = max(self._slowest_step_s, row.get("perf/step_s") or 0.0)
                self._warning_s = warning_s(self._minutes, weight_bytes(self._spec), self._slowest_step_s)
        return self._warning_s
