"""A gate of the user's own: requirements on any metric of metrics.jsonl."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollcall.evidence.arms import Pair
from rollcall.evidence.figures import amount, change
from rollcall.evidence.intervals import FEWEST_VALUES, correlated_mean, independent_mean
from rollcall.evidence.steps import MIN_STEPS, WARM_UP, Steps, means, too_few
from rollcall.evidence.verdict import INCONCLUSIVE, PASS, Condition, below, holds, mirrored

FEWEST_SEEDS = 3
LIMITS = ("at-most", "at-least")


def metrics_conditions(pairs: Sequence[Pair], gate: Mapping[str, Any]) -> Iterator[Condition]:
    """One pair is judged over its steps. Several, which differ in their seed, are judged over their means."""
    every = [Steps(pair, gate.get("min-steps", MIN_STEPS), gate.get("warm-up", WARM_UP)) for pair in pairs]
    names = [requirement["metric"] for requirement in gate["require"]]
    checks = [[steps.enough(), steps.finite(names)] for steps in every]
    shown = next((its for its in checks if any(check.verdict != PASS for check in its)), checks[0])
    yield from shown
    if all(check.verdict == PASS for check in shown):
        for requirement in gate["require"]:
            series = [steps.judged(requirement["metric"]) for steps in every]
            yield (_limit if requirement["is"] in LIMITS else compared)(requirement, series)


def fraction(value: float | str) -> float:
    """`5%` is 0.05."""
    return float(value[:-1]) / 100 if isinstance(value, str) else value


def _limit(requirement: Mapping[str, Any], series: list[tuple[np.ndarray, np.ndarray]]) -> Condition:
    metric, limit, is_ceiling = requirement["metric"], requirement["limit"], requirement["is"] == "at-most"
    name = f"{metric} {requirement['is'].replace('-', ' ')} {limit:g}"
    rule = "in the candidate, at every step after the warm-up"
    values = np.concatenate([candidate for _, candidate in series])
    if not values.size:
        return Condition(name, INCONCLUSIVE, "no value after the warm-up", rule)
    worst = float(values.max() if is_ceiling else values.min())
    figures = f"{'highest' if is_ceiling else 'lowest'} {amount(metric, worst)}"
    return Condition(name, holds(worst <= limit if is_ceiling else worst >= limit), figures, rule, {"worst": worst})


def compared(requirement: Mapping[str, Any], series: list[tuple[np.ndarray, np.ndarray]]) -> Condition:
    metric, wanted, by = requirement["metric"], requirement["is"], requirement.get("by", 0)
    name = f"{metric} {wanted.replace('-', ' ')}" + (f" by more than {by}" if by else "")
    relative, over_seeds = isinstance(by, str), len(series) > 1
    rule = f"the whole 95% interval of the difference, over {f'{len(series)} seeds' if over_seeds else 'steps'}"
    if (fewest := min(len(baseline) for baseline, _ in series)) < (1 if over_seeds else FEWEST_VALUES):
        return Condition(name, INCONCLUSIVE, too_few(fewest), rule)
    baseline, candidate = np.array([[side.mean() for side in both] for both in series]).T if over_seeds else series[0]
    interval = (independent_mean if over_seeds else correlated_mean)(candidate - baseline)
    if relative:
        if not baseline.mean():
            return Condition(name, INCONCLUSIVE, "the baseline's mean is 0; give `by` as a number", rule)
        interval = interval.over(abs(float(baseline.mean())))
    downwards, is_tolerance = wanted in ("lower", "not-higher"), wanted.startswith("not-")
    bound = fraction(by) if is_tolerance else -fraction(by)
    verdict = below(interval if downwards else mirrored(interval), bound, or_equal=is_tolerance)
    values = {"baseline": baseline.mean(), "candidate": candidate.mean(), "difference": interval, "relative": relative}
    return Condition(name, verdict, f"{means(metric, baseline, candidate)}, {change(interval, relative)}", rule, values)
