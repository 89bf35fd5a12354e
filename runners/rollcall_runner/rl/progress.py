"""Tracks a job's progress, and saves it when due, before a stop, after a failure, and at the end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rollcall.spec.kept_steps import best_step
from rollcall_runner.rl import transcripts
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rollout.placement import Placement
from rollcall_runner.runtime.compile_cache import keep_compiled
from rollcall_runner.runtime.errors import JobError, UpdateRefused
from rollcall_runner.runtime.failures import Halted, failure_of
from rollcall_runner.runtime.interrupts import TimeWarning
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.probes import check_probes
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer


@dataclass
class Progress:
    """Updates and saves.

    Every rank makes the same calls, with the engine on the GPUs unless a method says otherwise.
    """

    team: Team
    trainer: Trainer | None  # None on a rank that only hosts an engine
    placement: Placement
    checkpoints: Checkpoints
    log: StepLog
    time_warning: TimeWarning
    steps_done: int = 0
    evaluated: bool = True  # False while the evaluation after the newest step is still owed
    stream_state: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._steps_saved = self.steps_done

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        with self.team.failures.held() if self.checkpoints.are_wanted else nullcontext():
            try:
                yield
            except Halted as halted:
                (failure,) = halted.args
                raise replace(failure, message=failure.message + self._save_after_failure()).error() from None
            except Exception:
                if self.team.trainers == 1:  # with more, it might wait for a rank that is gone
                    with suppress(JobError, OSError):
                        self.checkpoints.wait()
                raise

    def try_update(self, samples: list[Sample], are_current: bool, probes: list[Sample]) -> dict[str, float] | None:
        """Trains with the trainer on the GPUs. Returns None after a failure that changed nothing and hung no rank."""
        if not (trainer := self.trainer):
            return {}
        self.checkpoints.wait(until_whole=False)
        begun = trainer.updates_begun
        try:
            return check_probes(trainer, probes) | trainer.update(samples, are_current, self.steps_done)
        except Exception as error:
            if trainer.updates_begun > begun or (trainer.team.size > 1 and not isinstance(error, UpdateRefused)):
                raise
            self.team.failures.report(failure_of(error))
        return None

    def complete_step(self, was_trained: bool, stream_state: dict[str, Any]) -> None:
        if not self.team.on_first(lambda: was_trained):
            self.team.halt_on_failure()
        keep_compiled()
        self.steps_done, self.evaluated, self.stream_state = self.steps_done + 1, False, stream_state

    def save_if_due(self, is_last: bool) -> Literal["go on", "stop"]:
        self.team.halt_on_failure()
        stops, is_due = self.team.on_first(lambda: (self.time_warning.received, self._is_due()))
        if is_last or not (stops or is_due):
            return "go on"
        if stops:
            self.pause()
            return "stop"
        self._save(in_background=True)  # an offloaded trainer is saved from its copies on the host
        return "go on"

    def pause(self) -> None:
        self.placement.to_trainer()
        self._save()

    def finish(self) -> None:
        self.placement.to_trainer()
        if self.checkpoints.are_wanted:
            self._save()

    def _is_due(self) -> bool:
        is_best = self.checkpoints.are_wanted and best_step(self.log.rows) == self.steps_done
        return is_best or self.checkpoints.is_due(self.steps_done)

    def _save(self, in_background: bool = False) -> None:
        if self.steps_done > self._steps_saved:
            stream = dict(self.stream_state)
            files = transcripts.as_files(self.team.collect(stream.pop(transcripts.KEY, {}), range(self.team.size)))
            if self.trainer:
                state = self.log.text, self.evaluated, stream, best_step(self.log.rows)
                self.checkpoints.save(self.trainer, self.steps_done, *state, in_background, files)
        if not in_background:
            self.checkpoints.wait()
        self.team.barrier()
        self._steps_saved = self.steps_done

    def _save_after_failure(self) -> str:
        """Saves what it can after a failure, and returns what to add to the failure's message."""
        try:
            self.checkpoints.wait()
            if self.steps_done > self._steps_saved:
                self.placement.to_trainer()
                self._save()
        except (JobError, OSError, RuntimeError) as error:
            return f"\nSaving then failed too: {error}"
        ways = "a retry goes on from there. After an edit, `submit --continue` does."
        saved = f"\nThe job is saved at step {self.steps_done}, and {ways}"
        return saved if self.steps_done else ""
