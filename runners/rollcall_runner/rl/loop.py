"""Runs the RL loop: it takes samples, trains on them, and syncs the weights to the engine."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.evaluation import Schedule
from rollcall_runner.rl.progress import Progress
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rollout.placement import Placement
from rollcall_runner.runtime.failures import Halted
from rollcall_runner.telemetry.timing import StepClock
from rollcall_runner.training.sample import Group, Sample


class Stream(Protocol):
    """Gives a step its samples: an engine's in `rl`, and the data's in `sft`."""

    probes: list[Sample]

    def take(self, count: int) -> tuple[list[Group], dict[str, float]]: ...
    def settle(self) -> None: ...
    def state(self) -> dict[str, Any]: ...
    def usage(self, step_s: float, waiting_s: float) -> dict[str, float]: ...


@dataclass
class Loop:
    settings: RlSettings
    stream: Stream
    placement: Placement
    evaluation: Schedule
    progress: Progress
    log: StepLog
    rung: int | None = None  # the step after which the job pauses, for its halving's arms to be ranked

    def run(self) -> bool:
        """Runs the steps and returns whether it finished; if not, it has saved. The trainer keeps the GPUs."""
        progress = self.progress
        with progress.saving_on_failure():
            self.placement.to_engine()
            if not progress.evaluated:
                self.log.amend(self.evaluation.after(progress.steps_done - 1))
                progress.evaluated = True
            for step in range(progress.steps_done, self.settings.steps):
                if step == self.rung:
                    progress.pause()
                    return False
                self._step(step)
                if progress.save_if_due(is_last=step + 1 == self.settings.steps) == "stop":
                    return False
            progress.finish()
        return True

    def _step(self, step: int) -> None:
        """Runs one step. Once the update is made, the step is completed and logged whatever else fails."""
        metrics, count = self.evaluation.before(step), self.settings.prompts_per_step
        clock = StepClock(self.progress.team, self.progress.checkpoints.held_bytes())
        with clock.phase("rollout"):
            groups, of_rollout = self.stream.take(count)
        with clock.phase("train"):
            self.placement.to_trainer()
            samples = [sample for group in groups for sample in group]
            are_current = not of_rollout.get("rollout/staleness")
            of_update = self.progress.try_update(samples, are_current, self.stream.probes)
        with clock.phase("weight_sync"):
            self.stream.settle()
            self.placement.to_engine()
        self.progress.complete_step(of_update is not None, self.stream.state())
        clock.reassign(of_rollout.pop("perf/reward_s", 0.0), "rollout", "reward")
        metrics |= (of_update or {}) | of_rollout | clock.metrics()
        metrics |= self.stream.usage(metrics["perf/step_s"], metrics["perf/rollout_s"] + metrics["perf/reward_s"])
        with suppress(Halted):
            metrics |= self.evaluation.after(step)
            self.progress.evaluated = True
        self.log.write(step, metrics, groups)
