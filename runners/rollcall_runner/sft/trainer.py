"""Reads the trainer's work on written replies as a cross-entropy."""

from __future__ import annotations

from dataclasses import replace

from rollcall_runner.training.sample import Sample
from rollcall_runner.training.shares import deal
from rollcall_runner.training.trainer import Trainer

_OF_RATIOS = ("train/clipped_share", "train/ratio_max", "train/rollout_ratio_max")


class SupervisedTrainer(Trainer):
    def update(self, samples: list[Sample], are_current: bool = False, steps_done: int = 0) -> dict[str, float]:
        """Makes one supervised update, and returns its metrics."""
        metrics = super().update(samples, False, steps_done)  # no engine's log-probs are there to compare
        # Every ratio is 1, so the surrogate loss has the cross-entropy's gradient, but not its value.
        metrics["train/loss"] = -metrics["train/logprob_mean"]
        return {name: value for name, value in metrics.items() if name not in _OF_RATIOS}

    def summed_loss(self, samples: list[Sample]) -> float:
        """Adds up the cross-entropy of the first rank's samples, and trains on nothing. Every rank must call it."""
        idle = [replace(sample, advantage=0.0) for sample in samples]
        shares = deal(idle, self.settings, self._groups.dp.size(), self.policy.longest_shared) if idle else []
        batches = self._packed(self.team.scatter(shares, self._replica_of_rank).forward_only)
        outputs = zip(batches, self.policy.run(batches, self._head.logprobs), strict=False)
        own = sum(float(each.double().sum()) for batch, each in outputs if self._reports and not batch.is_filler)
        self.counters.report()  # neither the calls nor their time count as the next step's
        self._head.timer.take()
        return -sum(self.team.gather(own))
