"""The objective: GRPO's clipped surrogate, its variants, and the terms that may be added."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from rollcall_runner.training.batches import MicroBatch, Trajectory


@dataclass(frozen=True)
class Objective:
    algorithm: str
    loss_averaging: str
    clip_low: float
    clip_high: float
    kl_coef: float
    entropy_coef: float
    importance_cap: float
    max_response_len: int

    @property
    def is_regularised(self) -> bool:
        """Then a sample without an advantage still has a gradient."""
        return bool(self.kl_coef or self.entropy_coef)

    @property
    def is_plain(self) -> bool:
        """Then each token's loss follows from its own log-prob by the formula that the fused loss knows."""
        return self.algorithm != "gspo" and not self.is_regularised and not self.importance_cap

    def weighted(self, global_batch: list[Trajectory]) -> list[Trajectory]:
        """Give each token its share of the loss, which then does not depend on how the batch is cut."""
        samples = len(global_batch)
        lengths = [len(each.trained) for each in global_batch]
        if self.algorithm == "dr-grpo":
            divisors = [samples * self.max_response_len] * samples
        elif self.algorithm == "gspo" or self.loss_averaging == "sequence":
            divisors = [samples * length for length in lengths]
        else:
            divisors = [sum(lengths)] * samples
        return [dataclasses.replace(each, weight=1 / by) for each, by in zip(global_batch, divisors, strict=True)]

    def loss(self, logprobs: torch.Tensor, entropy: torch.Tensor | None, batch: MicroBatch) -> torch.Tensor:
        # An on-policy update has no separate old log-probs: its ratio is 1, yet has a gradient.
        old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
        log_ratio = _sequence_means(logprobs - old, batch) if self.algorithm == "gspo" else logprobs - old
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        losses = -torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
        if self.importance_cap:
            losses = losses * (old - batch.rollout_logprobs).exp().clamp(max=self.importance_cap)
        if batch.reference_logprobs is not None:
            losses = losses + self.kl_coef * kl_estimate(logprobs, batch.reference_logprobs)
        if entropy is not None:
            losses = losses - self.entropy_coef * entropy
        return (losses * batch.weights).sum()


def kl_estimate(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Schulman's k3: unbiased, and never negative."""
    gap = reference_logprobs - logprobs
    return gap.expm1() - gap


def _sequence_means(values: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    zeros = values.new_zeros(len(batch.lengths))
    return zeros.scatter_reduce(0, batch.sequences, values, "mean", include_self=False)[batch.sequences]
