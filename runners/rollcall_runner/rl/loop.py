"""The RL loop: generate, score, train, hand the weights back."""

from __future__ import annotations

from dataclasses import dataclass

from rollcall_runner.interrupts import TimeWarning
from rollcall_runner.rl.evaluation import Evaluation
from rollcall_runner.rl.rollouts import Rollouts
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rollout.placement import Placement
from rollcall_runner.team import Team
from rollcall_runner.telemetry.timing import StepClock
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.trainer import Trainer


@dataclass
class Loop:
    team: Team
    rollouts: Rollouts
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
        clock = StepClock(self.team)
        with clock.phase("rollout"):
            rollout = self.rollouts.take(step)
        with clock.phase("train"):
            self.placement.to_trainer()
            if self.trainer:
                metrics |= self.trainer.update([sample.trajectory for group in rollout.groups for sample in group])
        with clock.phase("ahead"):
            self.rollouts.prepare_next(step)
        with clock.phase("weight_sync"):
            self.placement.to_engine()
        waited = clock.seconds["rollout"] + clock.seconds.pop("ahead")
        scoring = min(waited, sum(draw.scoring_s for draw in rollout.draws))
        clock.seconds |= {"rollout": waited - scoring, "reward": scoring}
        metrics |= rollout.metrics() | clock.metrics() | self.evaluation.after(step)
        self.log.write(step, metrics, rollout.groups)
