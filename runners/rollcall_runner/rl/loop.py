"""The RL loop: generate, score, train, hand the weights back."""

from __future__ import annotations

from dataclasses import dataclass

from rollcall.spec import RunFolder
from rollcall_runner.interrupts import TimeWarning
from rollcall_runner.rl.prompts import PromptOrder
from rollcall_runner.rl.samples import Scorer, rollout_metrics, write_samples
from rollcall_runner.rollout.engine import Engine
from rollcall_runner.telemetry.metrics import MetricsLog
from rollcall_runner.telemetry.timing import StepClock
from rollcall_runner.training.checkpoints import Checkpoints
from rollcall_runner.training.trainer import Trainer


@dataclass
class Loop:
    prompts: PromptOrder
    engine: Engine
    scorer: Scorer
    trainer: Trainer
    checkpoints: Checkpoints
    metrics: MetricsLog
    folder: RunFolder

    def run(self, steps: range, time_warning: TimeWarning) -> bool:
        """Whether the last step was reached. If not, a checkpoint holds all that was done."""
        for step in steps:
            self._step(step)
            if step + 1 < steps.stop and (time_warning.received or self.checkpoints.is_due(step + 1)):
                self.checkpoints.save(self.trainer, step + 1)
                if time_warning.received:
                    return False
        return True

    def _step(self, step: int) -> None:
        clock = StepClock(self.trainer.device)
        prompts = self.prompts.for_step(step)
        with clock.phase("rollout"):
            completions = self.engine.generate([prompt.ids for prompt in prompts], version=step)
        with clock.phase("reward"):
            groups = list(map(self.scorer, prompts, completions))
        with clock.phase("train"):
            training = self.trainer.update([sample.trajectory for group in groups for sample in group])
        with clock.phase("weight_sync"):
            self.engine.load_weights(self.trainer.weights())
        write_samples(self.folder.samples, step, groups)
        self.metrics.write(step, rollout_metrics(groups, clock.seconds["rollout"]) | training | clock.metrics())
