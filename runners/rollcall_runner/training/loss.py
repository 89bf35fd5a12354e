"""GRPO's clipped objective."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Clipping:
    clip_low: float
    clip_high: float


def clipped_loss(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor | None, advantages: torch.Tensor, clipping: Clipping
) -> torch.Tensor:
    """The sum over tokens. Without `old_logprobs` the update is on-policy: the ratio is 1, yet has a gradient."""
    ratio = (logprobs - (logprobs.detach() if old_logprobs is None else old_logprobs)).exp()
    clipped = ratio.clamp(1 - clipping.clip_low, 1 + clipping.clip_high)
    return -torch.minimum(ratio * advantages, clipped * advantages).sum()
