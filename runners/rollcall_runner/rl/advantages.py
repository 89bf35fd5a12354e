"""Computes GRPO's advantage: how a sample's reward stands among those of the same prompt."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from rollcall_runner.training.sample import Group, Sample


def group_advantages(rewards: Sequence[float], standardise: bool = True) -> list[float]:
    """Returns a group's advantages: exactly zero where rewards tie, and standardised at most the root of its size."""
    # Rewards that differ by rounding alone (0.1 + 0.2 and 0.3) tie: dividing would make a signal of the noise.
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-6, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6 if standardise else 1) for reward in rewards]


def give_advantages(group: Group, standardise: bool) -> None:
    """Sets each sample's advantage. A failed sample gets none, and does not affect the others'."""
    if scored := [(sample, sample.reward) for sample in group if sample.reward is not None]:
        advantages = group_advantages([reward for _, reward in scored], standardise)
        for (sample, _), advantage in zip(scored, advantages, strict=True):
            sample.advantage = advantage


def is_tied(group: Group) -> bool:
    return not any(sample.advantage for sample in group)


def part_means(samples: list[Sample], prefix: str = "") -> dict[str, float]:
    """Averages each part of the reward over the samples that have it."""
    values = defaultdict(list)
    for sample in samples:
        for name, value in sample.reward_parts.items():
            values[name].append(value)
    return {f"{prefix}reward/{name}": statistics.fmean(values[name]) for name in sorted(values)}


def mean_reward(samples: list[Sample]) -> float:
    """Averages the scored samples' rewards. Counting a failed sample as 0 would bias the mean."""
    return statistics.fmean(sample.reward for sample in samples if sample.reward is not None)
