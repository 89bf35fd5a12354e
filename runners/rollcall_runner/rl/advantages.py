"""GRPO's advantage: how a sample's reward stands among those of the same prompt."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from rollcall_runner.training.sample import Group, Sample


def group_advantages(rewards: Sequence[float], standardise: bool = True) -> list[float]:
    """Exactly zero where the rewards tie. Standard scores never pass the root of the group's size."""
    # Rewards that differ by rounding alone (0.1 + 0.2 and 0.3) tie: dividing would make a signal of the noise.
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-6, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6 if standardise else 1) for reward in rewards]


def give_advantages(group: Group, standardise: bool) -> None:
    """A sample that failed says nothing of the model, so it has none and does not move the others'."""
    if scored := [(sample, sample.reward) for sample in group if sample.reward is not None]:
        advantages = group_advantages([reward for _, reward in scored], standardise)
        for (sample, _), advantage in zip(scored, advantages, strict=True):
            sample.advantage = advantage


def is_tied(group: Group) -> bool:
    return not any(sample.advantage for sample in group)


def mean_reward(samples: list[Sample]) -> float:
    """A sample that failed has no score: as 0 it would read as a bad reply, or beat every negative reward."""
    return statistics.fmean(sample.reward for sample in samples if sample.reward is not None)
