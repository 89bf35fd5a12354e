"""The RL loop: generate, score, train, hand the weights back; and save, when it is time or the job fails."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from rollcall_runner.errors import JobError, NotFinite
from rollcall_runner.interrupts import TimeWarning
from rollcall_runner.rl.evaluation import Evaluation
from rollcall_runner.rl.rollouts import Rollouts
from rollcall_runner.rl.samples import Rollout
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.rollout.placement import Placement
from rollcall_runner.setbacks import Halted, setback_of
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
    steps_done: int
    evaluated: bool  # False while the evaluation after the newest step is still owed

    def run(self, steps: int, time_warning: TimeWarning) -> bool:
        """Whether the last step was reached; if not, a checkpoint holds all. It starts and ends with the trainer."""
        self._steps_saved = self.steps_done
        with self.team.setbacks.held() if self.checkpoints.are_wanted else nullcontext():
            try:
                return self._run(steps, time_warning)
            except Halted as halted:
                (setback,) = halted.args
            raise replace(setback, message=setback.message + self._save_after_failure()).error()

    def _run(self, steps: int, time_warning: TimeWarning) -> bool:
        """`Halted` only ever comes at the engine's turn."""
        self.placement.to_engine()
        if not self.evaluated:
            self.log.amend(self.evaluation.after(self.steps_done - 1))
            self.evaluated = True
        while self.steps_done < steps:
            self._step(self.steps_done)
            self.team.halt_on_setback()
            stops, is_due = self.team.on_first(
                lambda: (time_warning.received, self.checkpoints.is_due(self.steps_done))
            )
            if self.steps_done < steps and (stops or is_due):
                self.placement.to_trainer()
                self._save()
                if stops:
                    return False
                self.placement.to_engine()
        self.placement.to_trainer()
        if self.checkpoints.are_wanted:
            self._save()
        return True

    def _step(self, step: int) -> None:
        """Once the update is made, the step is completed and logged whatever else fails."""
        metrics = self.evaluation.before(step)
        clock = StepClock(self.team)
        with clock.phase("rollout"):
            rollout = self.rollouts.take(step)
        with clock.phase("train"):
            self.placement.to_trainer()
            trained = self._update(rollout)
        with clock.phase("ahead"), suppress(Halted):
            self.rollouts.prepare_next(step)
        with clock.phase("weight_sync"):
            self.placement.to_engine()
        if self.team.on_first(lambda: trained is None):
            self.team.halt_on_setback()
        self.steps_done, self.evaluated = step + 1, False
        waited = clock.seconds["rollout"] + clock.seconds.pop("ahead")
        scoring = min(waited, sum(draw.scoring_s for draw in rollout.draws))
        clock.seconds |= {"rollout": waited - scoring, "reward": scoring}
        metrics |= (trained or {}) | rollout.metrics() | clock.metrics()
        with suppress(Halted):
            metrics |= self.evaluation.after(step)
            self.evaluated = True
        self.log.write(step, metrics, rollout.groups)

    def _update(self, rollout: Rollout) -> dict[str, float] | None:
        """Returns None after a failure that changed nothing, and that leaves no other rank waiting in a collective."""
        if not (trainer := self.trainer):
            return {}
        begun = trainer.updates_begun
        try:
            return trainer.update([sample.trajectory for group in rollout.groups for sample in group])
        except Exception as error:
            if trainer.updates_begun > begun or (trainer.team.size > 1 and not isinstance(error, NotFinite)):
                raise
            self.team.setbacks.report(setback_of(error))
        return None

    def _save(self) -> None:
        if self.trainer and self.steps_done > self._steps_saved:
            self.checkpoints.save(self.trainer, self.steps_done, self.log.text, self.evaluated)
        self.team.barrier()
        self._steps_saved = self.steps_done

    def _save_after_failure(self) -> str:
        """What to add to the failure's message."""
        try:
            if self.steps_done > self._steps_saved:
                self.placement.to_trainer()
                self._save()
        except (JobError, OSError, RuntimeError) as error:
            return f"\nSaving then failed too: {error}"
        return (
            f"\nThe job is saved at step {self.steps_done}, and a retry goes on from there." if self.steps_done else ""
        )
