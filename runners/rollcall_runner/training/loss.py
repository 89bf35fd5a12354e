"""Computes the loss of an objective: the algorithm's or the user's, and the terms that may be added to it."""

from __future__ import annotations

import dataclasses
import math

import torch

from rollcall.spec.algorithms import Correction, Objective
from rollcall_kernels.grpo import LARGEST_LOG_RATIO
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.own_loss import own_losses
from rollcall_runner.training.sample import Sample

_LARGEST_KL_EXPONENT = 10.0


def with_loss_weights(objective: Objective, global_batch: list[Sample]) -> list[Sample]:
    """Gives each token its share of the loss, which then does not depend on how the batch is cut. Text is left out."""
    count, lengths = len(global_batch), [sample.generated_length for sample in global_batch]
    counts = [not (objective.masks_truncated and sample.truncated) for sample in global_batch]
    divisors = {
        "token": [sum(length for length, it_counts in zip(lengths, counts, strict=True) if it_counts)] * count,
        "sequence": [count * length for length in lengths],
        "longest-response": [count * objective.max_response_len] * count,
    }[objective.averaging]
    return [
        dataclasses.replace(sample, loss_weight=1 / divisor if it_counts else 0.0, turns=[])
        for sample, divisor, it_counts in zip(global_batch, divisors, counts, strict=True)
    ]


def policy_loss(
    objective: Objective, logprobs: torch.Tensor, entropy: torch.Tensor | None, batch: MicroBatch
) -> torch.Tensor:
    # An on-policy update has no separate old log-probs: its ratio is 1, yet has a gradient.
    old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    if objective.own_loss and not batch.is_filler:
        losses = own_losses(objective, objective.own_loss, _offered(objective, logprobs, old, entropy, batch))
    else:
        ratio, advantages = ratios(objective, logprobs, old, batch), token_advantages(objective, old, batch)
        if objective.algorithm.clips == "weight":
            losses = -_clipped(objective, ratio.detach()) * advantages * logprobs
        else:
            losses = -_surrogate(objective, ratio, advantages)
    if objective.correction:
        losses = losses * importance_weights(objective.correction, (old - batch.rollout_logprobs).exp())
    if objective.kl_coef and batch.reference_logprobs is not None:
        losses = losses + objective.kl_coef * kl_estimate(logprobs, batch.reference_logprobs)
    if entropy is not None:
        losses = losses - objective.entropy_coef * entropy
    return (losses * batch.weights).sum()


def token_advantages(objective: Objective, old: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """In distillation a token's advantage is how much likelier the teacher finds it, which lowers the reverse KL."""
    if objective.distills and batch.reference_logprobs is not None:
        return batch.advantages * (batch.reference_logprobs - old)
    return batch.advantages


def ratios(objective: Objective, logprobs: torch.Tensor, old: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Returns the importance ratios. They are bounded, since an infinite one has a gradient of NaN even if clipped."""
    log_ratio = _sequence_means(logprobs - old, batch) if objective.algorithm.ratio == "sequence" else logprobs - old
    return log_ratio.clamp(max=LARGEST_LOG_RATIO).exp()


def is_clipped(objective: Objective, ratio: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """Says for each token whether a clip changes its loss."""
    if objective.algorithm.clips == "weight":
        return (_clipped(objective, ratio) != ratio) & (advantages != 0)
    return _surrogate(objective, ratio, advantages) != ratio * advantages


def importance_weights(correction: Correction, over_engine: torch.Tensor) -> torch.Tensor:
    """Turns the trainer's probabilities over the engine's into the tokens' weights."""
    weights = over_engine.clamp(max=correction.cap).masked_fill(over_engine < correction.floor, 0)
    return weights.masked_fill(over_engine > correction.cap, 0) if correction.masks else weights


def kl_estimate(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Estimates the KL divergence by Schulman's k3, which is never negative.

    Far out it follows its tangent, so that it cannot overflow and still pulls the token back.
    """
    gap = reference_logprobs - logprobs
    near = gap.clamp(max=_LARGEST_KL_EXPONENT)
    return near.expm1() - near + (gap - _LARGEST_KL_EXPONENT).relu() * math.expm1(_LARGEST_KL_EXPONENT)


def _offered(
    objective: Objective, logprobs: torch.Tensor, old: torch.Tensor, entropy: torch.Tensor | None, batch: MicroBatch
) -> dict[str, torch.Tensor | None]:
    reference = batch.reference_logprobs
    if reference is None and objective.has_reference:
        reference = old  # the kernel gate's samples get no pass through the second model
    return {
        "logprobs": logprobs,
        "old_logprobs": old,
        "advantages": token_advantages(objective, old, batch),
        "rollout_logprobs": batch.rollout_logprobs,
        "reference_logprobs": reference,
        "entropy": entropy,
        "sequences": batch.sequences,
    }


def _surrogate(objective: Objective, ratio: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    clipped = _clipped(objective, ratio)
    gain = torch.minimum(ratio * advantages, clipped * advantages)
    if objective.dual_clip:
        return torch.where(advantages < 0, torch.maximum(gain, objective.dual_clip * advantages), gain)
    return gain


def _clipped(objective: Objective, ratio: torch.Tensor) -> torch.Tensor:
    return ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)


def _sequence_means(values: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    zeros = values.new_zeros(len(batch.lengths))
    return zeros.scatter_reduce(0, batch.sequences, values, "mean", include_self=False)[batch.sequences]
