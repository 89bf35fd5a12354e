"""Computes the loss of an objective: the clipped surrogate, and the terms that may be added to it."""

from __future__ import annotations

import dataclasses

import torch

from rollcall.spec.algorithms import Objective
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.sample import Sample


def with_loss_weights(objective: Objective, global_batch: list[Sample]) -> list[Sample]:
    """Gives each token its share of the loss, which then does not depend on how the batch is cut. Text is left out."""
    count, lengths = len(global_batch), [sample.generated_length for sample in global_batch]
    divisors = {
        "token": [sum(lengths)] * count,
        "sequence": [count * length for length in lengths],
        "longest-response": [count * objective.max_response_len] * count,
    }[objective.averaging]
    pairs = zip(global_batch, divisors, strict=True)
    return [dataclasses.replace(sample, loss_weight=1 / divisor, turns=[]) for sample, divisor in pairs]


def policy_loss(
    objective: Objective, logprobs: torch.Tensor, entropy: torch.Tensor | None, batch: MicroBatch
) -> torch.Tensor:
    # An on-policy update has no separate old log-probs: its ratio is 1, yet has a gradient.
    old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    log_ratio = _sequence_means(logprobs - old, batch) if objective.algorithm.ratio == "sequence" else logprobs - old
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)
    losses = -torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
    if objective.importance_cap:
        losses = losses * (old - batch.rollout_logprobs).exp().clamp(max=objective.importance_cap)
    if batch.reference_logprobs is not None:
        losses = losses + objective.kl_coef * kl_estimate(logprobs, batch.reference_logprobs)
    if entropy is not None:
        losses = losses - objective.entropy_coef * entropy
    return (losses * batch.weights).sum()


def kl_estimate(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Estimates the KL divergence by Schulman's k3, which is unbiased and never negative."""
    gap = reference_logprobs - logprobs
    return gap.expm1() - gap


def _sequence_means(values: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    zeros = values.new_zeros(len(batch.lengths))
    return zeros.scatter_reduce(0, batch.sequences, values, "mean", include_self=False)[batch.sequences]
