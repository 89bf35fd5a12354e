"""The RL loop: generate, score, train, hand the weights back."""

from __future__ import annotations

from dataclasses import dataclass

from rollcall_runner.interrupts import TimeWarning
from rollcall_runner.rl.evaluation import Evaluation
from rollcall_runner.rl.prompts import PromptOrder
from rollcall_runner.rl.sampler import Sampler
from rollcall_runner.rl.samples import rollout_metrics
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rollout.engine import Sampling
from rollcall_runner.rollout.placement import Placement
from rollcall_runner.team import Team
from rollcall_runner.telemetry.timing import StepClock
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.trainer import Trainer


@dataclass
class Loop:
    team: Team
    prompts: PromptOrder
    sampler: Sampler
    sampling: Sampling
    trainer: Trainer | None  # None on a rank that only hosts an engine
    placement: Placement
    evaluation: Evaluation
    checkpoints: Checkpoints
    log: StepLog

    def run(self, steps: range, time_warning: TimeWarning) -> bool:
        """Whether the last step was reached; if not, a checkpoint holds all. It starts and ends with the trainer."""
        self.placement.to_engine()
        for step in steps[:-1]:
            self._step(step)
            stopping = self.team.on_first(lambda: time_warning.received)
            if stopping or self.checkpoints.is_due(step + 1):
                self.placement.to_trainer()
                if self.trainer:
                    self.checkpoints.save(self.trainer, step + 1)
                self.team.barrier()
                if stopping:
                    return False
                self.placement.to_engine()
        self._step(steps[-1])
        self.placement.to_trainer()
        return True

    def _step(self, step: int) -> None:
        metrics = self.evaluation.before(step)
        clock, prompts = StepClock(self.team), self.prompts.for_step(step)
        with clock.phase("rollout"):
            completions = self.sampler.generate(prompts, self.sampling, version=step)
        with clock.phase("reward"):
            groups = self.sampler.score(prompts, completions)
        with clock.phase("train"):
            self.placement.to_trainer()
            if self.trainer:
                metrics |= self.trainer.update([sample.trajectory for group in groups for sample in group])
        with clock.phase("weight_sync"):
            self.placement.to_engine()
        metrics |= rollout_metrics(groups, clock.seconds["rollout"]) | clock.metrics() | self.evaluation.after(step)
        self.log.write(step, metrics, groups)
