"""GRPO's advantage: how a sample's reward stands among those of the same prompt."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float], standardise: bool = True) -> list[float]:
    """Exactly zero where the rewards tie. Standard scores never pass the root of the group's size."""
    # Rewards that differ by rounding alone (0.1 + 0.2 and 0.3) tie: dividing would make a signal of the noise.
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-6, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6 if standardise else 1) for reward in rewards]
