"""Judges a gate of the user's own, which sets requirements on any metric of metrics.jsonl."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rollcall.checks.gate_needs import LIMITS, is_learned, is_timing, required_steps
from rollcall.evidence.arms import Pair
from rollcall.evidence.evaluations import evaluation_files, of_set, read_sets, together
from rollcall.evidence.figures import amount, change
from rollcall.evidence.gates.held_out_gate import ADD_SEEDS
from rollcall.evidence.gates.steps import Steps, means, too_few
from rollcall.evidence.held_out import HeldOut
from rollcall.evidence.intervals import FEWEST_VALUES, RUN_TO_RUN, Interval, drifting_mean, independent_mean
from rollcall.evidence.verdict import INCONCLUSIVE, PASS, Condition, below, holds, mirrored
from rollcall.spec.eval_sets import Measure
from rollcall.spec.settings import GateRequire, GateSettings

Series = list[tuple[np.ndarray, np.ndarray]]  # for each seed, the baseline's and the candidate's values


def metrics_conditions(pairs: Sequence[Pair], gate: GateSettings) -> Iterator[Condition]:
    """Judges a gate's requirements: one pair over its steps, or several that differ in their seed over their means."""
    every = [Steps(pair, *required_steps(gate), gate.last) for pair in pairs]
    names = [requirement.metric for requirement in gate.require or ()]
    checks = [[steps.enough(), steps.finite(names)] for steps in every]
    shown = next((its for its in checks if any(check.verdict != PASS for check in its)), checks[0])
    yield from shown
    if all(check.verdict == PASS for check in shown):
        for requirement in gate.require or ():
            if requirement.is_ in LIMITS:
                yield replace(_limit(requirement, every), is_aim=True)
            else:
                series = [steps.judged(requirement.metric) for steps in every]
                yield replace(compared(requirement, series, _by_problem(every, requirement.metric)), is_aim=True)


def fraction(value: float | str) -> float:
    """Reads a number or a percentage as a fraction, so that `5%` is 0.05."""
    return float(value[:-1]) / 100 if isinstance(value, str) else value


def _limit(requirement: GateRequire, every: list[Steps]) -> Condition:
    metric, limit, is_ceiling = requirement.metric, requirement.limit or 0, requirement.is_ == "at-most"
    name = f"{metric} {requirement.is_.replace('-', ' ')} {limit:g}"
    rule = "in the candidate, at every step after the warm-up"
    values = np.concatenate([each.pair.candidate.column(metric)[each.warm_up :].compressed() for each in every])
    if not values.size:
        return Condition(name, INCONCLUSIVE, "no value after the warm-up", rule)
    worst = float(values.max() if is_ceiling else values.min())
    figures = f"{'highest' if is_ceiling else 'lowest'} {amount(metric, worst)}"
    return Condition(name, holds(worst <= limit if is_ceiling else worst >= limit), figures, rule, {"worst": worst})


def _by_problem(every: list[Steps], metric: str) -> HeldOut | None:
    """Reads the evaluations at the paired steps that both runs of a pair have, unless the arms share no problem."""
    if not (metric.startswith("eval/") and (measure := Measure.of(metric))):
        return None
    seeds = []
    for steps in every:
        files = {
            run: {done - window.start: path for done, path in evaluation_files(run).items() if done - 1 in window}
            for run, window in zip(steps.pair, steps.windows(), strict=True)
        }
        if not (done := set.intersection(*map(set, files.values()))):
            return None
        ours, theirs = (
            together([of_set(read_sets(run, files[run][each]), measure.set).pass_at(measure.k) for each in done])
            for run in steps.pair
        )
        seeds.append((ours, theirs))
    scores = HeldOut.of(seeds)
    return scores if scores.paired.any(1).all() else None


def compared(requirement: GateRequire, series: Series, held_out: HeldOut | None = None) -> Condition:
    metric, wanted, by = requirement.metric, requirement.is_, requirement.by or 0
    name = f"{metric} {wanted.replace('-', ' ')}" + (f" by more than {by}" if by else "")
    relative, over_seeds = isinstance(by, str), len(series) > 1
    rule = f"the whole 95% interval of the difference, over {f'{len(series)} seeds' if over_seeds else 'steps'}"
    fewest = min(len(baseline) for baseline, _ in series)
    if fewest and is_learned(metric) and not over_seeds:
        return Condition(name, INCONCLUSIVE, f"{means(metric, *series[0])}; {ADD_SEEDS}", "it is judged over seeds")
    if fewest < (1 if over_seeds else FEWEST_VALUES):
        return Condition(name, INCONCLUSIVE, too_few(fewest), rule)
    baseline, candidate = np.array([[side.mean() for side in both] for both in series]).T if over_seeds else series[0]
    interval = (independent_mean if over_seeds else drifting_mean)(candidate - baseline)
    if held_out:
        baseline, candidate = held_out.by_problem(held_out.baseline), held_out.by_problem(held_out.candidate)
        interval, rule = held_out.interval(), f"{rule} and over problems"
    elif is_timing(metric) and not over_seeds:
        interval = Interval.around(interval.estimate, math.hypot(interval.reach, RUN_TO_RUN * baseline.mean()))
        rule += ", which allows for drift and for runs that differ by 2%"
    if relative:
        if not baseline.mean():
            return Condition(name, INCONCLUSIVE, "the baseline's mean is 0; give `by` as a number", rule)
        interval = interval.over(abs(float(baseline.mean())))
    downwards, is_tolerance = wanted in ("lower", "not-higher"), wanted.startswith("not-")
    bound = fraction(by) if is_tolerance else -fraction(by)
    verdict = below(interval if downwards else mirrored(interval), bound, or_equal=is_tolerance)
    values = {"baseline": baseline.mean(), "candidate": candidate.mean(), "difference": interval, "relative": relative}
    return Condition(name, verdict, f"{means(metric, baseline, candidate)}, {change(interval, relative)}", rule, values)
