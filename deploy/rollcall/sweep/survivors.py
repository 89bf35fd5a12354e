"""Scores and ranks the arms of a `halving`, and picks those that go on. Nothing here reads a file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from rollcall.spec.settings import HalvingSettings
from rollcall.spec.windows import level_window


def rungs_of(rule: HalvingSettings) -> list[int]:
    return sorted(set(rule.at))


def is_held_out(rule: HalvingSettings) -> bool:
    return rule.metric.startswith("eval/")


def score_of(rule: HalvingSettings, rows: Sequence[Mapping[str, Any]]) -> float | None:
    """Scores a job by its steps so far, or returns None if they lack the metric. One step's value is too noisy to rank
    by, unless it is an evaluation.
    """
    window = 1 if is_held_out(rule) else level_window(len(rows))
    values = [row[rule.metric] for row in rows[-window:] if rule.metric in row]
    return mean_of(values) if values else None


def mean_of(values: Sequence[float]) -> float:
    """Gives NaN unless all are finite. The sum is exact, so equal values in another order still tie."""
    return math.fsum(value / len(values) for value in values) if all(map(math.isfinite, values)) else math.nan


def ranks_of(rule: HalvingSettings, scores: Mapping[int, float]) -> dict[int, int]:
    """Ranks the arms from 1. Equal scores share the better rank, and an arm whose score is NaN has none."""
    finite = {arm: score for arm, score in scores.items() if math.isfinite(score)}
    first: dict[float, int] = {}
    for rank, score in enumerate(sorted(finite.values(), reverse=rule.best == "highest"), 1):
        first.setdefault(score, rank)
    return {arm: first[score] for arm, score in finite.items()}


def places_for(rule: HalvingSettings, entered: int) -> int:
    """Says how many arms go on. It is at least one, and of several never all."""
    return max(1, min(math.ceil(Fraction(str(rule.keep)) * entered), entered - 1))


def survivors(rule: HalvingSettings, scores: Mapping[int, float], entered: int) -> set[int]:
    """Picks the arms that go on. `entered` also counts those without a score. Arms that tie are never parted."""
    return {arm for arm, rank in ranks_of(rule, scores).items() if rank <= places_for(rule, entered)}
