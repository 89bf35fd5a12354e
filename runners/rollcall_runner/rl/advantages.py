"""Computes advantages: how a sample's reward stands among those of the same prompt."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rollcall.fit.objective_limits import WHOLE_REWARD, named_parts
from rollcall.spec import UserError
from rollcall.spec.algorithms import ALGORITHMS, Advantage
from rollcall.spec.settings import RlSettings
from rollcall.spec.typos import did_you_mean
from rollcall_runner.training.sample import Group, Sample

_PENALTY = "length-penalty"


class Comparison(NamedTuple):
    """Says how a group's samples are compared. If they tie in what dynamic sampling looks at, all advantages are 0."""

    advantage: Advantage = "standardised"
    tie_part: str | None = None  # the part of the reward that dynamic sampling looks at
    needs_part: bool = False  # it is from a function's dict, so nothing could tell before the job whether it exists
    penalty_weight: float = 0.0  # without a part, it looks at the reward less this much of the length penalty

    @classmethod
    def of(cls, settings: RlSettings) -> Comparison:
        advantage, part = ALGORITHMS[settings.algorithm].advantage, settings.resample_on
        if not settings.resample_tied or part == WHOLE_REWARD:
            return cls(advantage)
        if part:
            return cls(advantage, part, needs_part=part not in (*named_parts(settings), "environment"))
        weights = settings.rewards or {}
        has_others = settings.environment or any(weight for name, weight in weights.items() if name != _PENALTY)
        return cls(advantage, penalty_weight=weights.get(_PENALTY, 0.0) if has_others else 0.0)

    def ties(self, scored: list[Sample]) -> bool:
        if self.tie_part is None:
            penalties = [self.penalty_weight * sample.reward_parts.get(_PENALTY, 0.0) for sample in scored]
            return _tie([(sample.reward or 0) - penalty for sample, penalty in zip(scored, penalties, strict=True)])
        values = [sample.reward_parts[self.tie_part] for sample in scored if self.tie_part in sample.reward_parts]
        if not values and self.needs_part:
            parts = sorted({name for sample in scored for name in sample.reward_parts})
            cause = f"no sample of a prompt has a part `{self.tie_part}`.{did_you_mean(self.tie_part, parts)}"
            fix = f"Have the reward return it, or name one of {', '.join([*parts, WHOLE_REWARD])}."
            raise UserError(f"`resample-on`: {cause} {fix}")
        return bool(values) and _tie(values)  # a prompt that this reward did not score is judged by its whole reward


def group_advantages(rewards: Sequence[float], kind: Advantage = "standardised") -> list[float]:
    """Returns a group's advantages: exactly zero where rewards tie, and standardised at most the root of its size."""
    if _tie(rewards):
        return [0.0] * len(rewards)
    mean, deviation, count = statistics.fmean(rewards), statistics.stdev(rewards), len(rewards)
    divisor = {"standardised": deviation + 1e-6, "leave-one-out": (count - 1) / count}.get(kind, 1)
    return [(reward - mean) / divisor for reward in rewards]


def give_advantages(group: Group, comparison: Comparison) -> None:
    """Sets each sample's advantage. A failed sample gets none, and does not affect the others'."""
    scored = [sample for sample in group if sample.reward is not None]
    if comparison.advantage == "teacher":
        for sample in scored:
            sample.advantage = 1.0  # the trainer multiplies it by each token's own
    elif scored and not comparison.ties(scored):
        advantages = group_advantages([sample.reward or 0.0 for sample in scored], comparison.advantage)
        for sample, advantage in zip(scored, advantages, strict=True):
            sample.advantage = advantage


def _tie(rewards: Sequence[float]) -> bool:
    # Rewards that differ by rounding alone (0.1 + 0.2 and 0.3) tie: dividing would make a signal of the noise.
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-6, abs_tol=1e-12)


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
