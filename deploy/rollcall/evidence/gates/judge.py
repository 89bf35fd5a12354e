"""Judges a gate of any kind on run folders."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcall.checks.gate_needs import FEWEST_SEEDS, REPEAT_SETTINGS, arm_settings, compared_scores
from rollcall.evidence.arms import Experiment, Pair, experiments, named_differences, unreadable
from rollcall.evidence.evaluations import last_sets, of_set, tested_measures
from rollcall.evidence.failed_samples import failed_samples
from rollcall.evidence.gates.disagreement import disagreements
from rollcall.evidence.gates.held_out_gate import conditions_of_measures
from rollcall.evidence.gates.kernel_gate import MIN_GAIN, kernel_conditions
from rollcall.evidence.gates.metrics_gate import fraction, metrics_conditions
from rollcall.evidence.gates.paired_gate import PairedOutcomes, paired_conditions
from rollcall.evidence.hiding import Hider
from rollcall.evidence.run import Run, described
from rollcall.evidence.verdict import FAIL, INCONCLUSIVE, PASS, Comparison, Condition, GateReport
from rollcall.spec import UserError
from rollcall.spec.settings import GateSettings
from rollcall.sweep.axes import flatten

Arm = tuple[str, Sequence[Run]]  # its name, and its runs
Judge = Callable[[list[Pair]], Iterable[Condition]]


def judge_gate(rule: Mapping[str, Any], folders: Sequence[Path]) -> GateReport:
    """Judges a scenario's gate on its jobs' run folders. A missing or damaged one makes it inconclusive."""
    gate = GateSettings(rule)
    try:
        runs = [Run(folder) for folder in folders]
    except (UserError, OSError) as error:
        return _not_judged(gate, error)
    return judge_runs(gate, runs)


def judge_runs(gate: GateSettings, runs: Sequence[Run], absent: Sequence[str] = ()) -> GateReport:
    """Sorts a scenario's runs into the gate's arms and judges them.

    `absent` names the jobs that have no folder to read.
    """
    if absent:
        return _not_judged(gate, f"job {absent[0]} has not started, or its folder is damaged")
    picks = arm_settings(gate, runs[0].spec.scenario if runs else "rl")
    baseline, *candidates = ((described(pick), [run for run in runs if run.has(pick)]) for pick in picks)
    return judge_arms(gate, baseline, candidates, {name for pick in picks for name in pick})


def judge_arms(gate: GateSettings, baseline: Arm, candidates: Sequence[Arm], arm: Collection[str]) -> GateReport:
    """Judges each candidate against the baseline, and passes only if all do.

    The runs may differ in the settings `arm`.
    """
    titled = [
        (_joined(name if len(candidates) > 1 else "", experiment.title), experiment)
        for name, runs in candidates
        for experiment in experiments(baseline[1], runs, arm, compared_scores(gate))
    ]
    judge = _judge(gate, [experiment for _, experiment in titled])
    comparisons = [each for title, experiment in titled for each in _comparisons(gate, title, experiment, judge, arm)]
    hide = Hider(run for _, runs in (baseline, *candidates) for run in runs)
    return hide(GateReport(gate.kind, baseline[0], ", ".join(name for name, _ in candidates), comparisons))


def _judge(gate: GateSettings, every: list[Experiment]) -> Judge:
    """Returns the function that judges one experiment.

    One that cannot be judged keeps its share of the risk, so that a damaged job changes no other's verdict.
    """
    min_gain = fraction(gate.min_gain or MIN_GAIN)
    if gate.kind == "metrics":
        return lambda pairs: metrics_conditions(pairs, gate)
    if gate.kind == "kernel":
        total = sum(len(experiment.pairs) for experiment in every)
        return lambda pairs: kernel_conditions(pairs[0], min_gain, total)
    outcomes, tests = functools.cache(PairedOutcomes.of), []
    for experiment in every:
        with contextlib.suppress(UserError, OSError):  # its own comparison tells of it
            tests.append(outcomes(tuple(experiment.pairs)).tests)
    total = sum(tests) + max(tests, default=1) * (len(every) - len(tests))

    def paired(pairs: list[Pair]) -> Iterable[Condition]:
        if pairs[0].baseline.spec.scenario == "rl":
            return _held_out(pairs, len(every))
        return paired_conditions(outcomes(tuple(pairs)), total, min_gain)

    return paired


def _held_out(pairs: list[Pair], tests: int) -> Iterable[Condition]:
    last = [(last_sets(pair.baseline), last_sets(pair.candidate)) for pair in pairs]
    if not all(map(all, last)):
        return [Condition("outcomes", INCONCLUSIVE, "a run has no evaluation; add `eval`, or use a gate on metrics")]
    seeds = {
        measure: [(of_set(ours, measure.set), of_set(theirs, measure.set)) for ours, theirs in last]
        for measure in tested_measures(run for pair in pairs for run in pair)
    }
    # Jobs that only evaluate have no lucky run of training to be told from.
    trains = any(run.spec.rl.steps for pair in pairs for run in pair)
    return conditions_of_measures(seeds, tests, FEWEST_SEEDS if trains else 1)


def _comparisons(
    gate: GateSettings, title: str, experiment: Experiment, judge: Judge, arm: Collection[str]
) -> Iterator[Comparison]:
    if experiment.obstacles:
        yield Comparison(title, experiment.jobs, experiment.obstacles)
        return
    together = gate.kind == "paired" or (gate.kind == "metrics" and len(experiment.pairs) >= FEWEST_SEEDS)
    for pairs in [experiment.pairs] if together else [[pair] for pair in experiment.pairs]:
        settings = pairs[0].candidate.settings if len(pairs) < len(experiment.pairs) else {}
        repeat = described({name: settings[name] for name in REPEAT_SETTINGS if name in settings})
        try:
            conditions = [*disagreements(pairs), *failed_samples(pairs, gate)]
            if all(condition.verdict == PASS for condition in conditions):
                conditions += judge(pairs)
            conditions = [*named_differences(pairs, arm), *conditions]
        except (UserError, OSError) as error:
            conditions = [unreadable(error)]
        yield Comparison(
            _joined(title, repeat), [run.id for pair in pairs for run in pair], _if_current(pairs, conditions)
        )


def _if_current(pairs: list[Pair], conditions: list[Condition]) -> list[Condition]:
    """Makes the conditions inconclusive if a run is outdated. Its figures are still shown."""
    advice = "`submit --rerun-outdated` runs it anew"
    outdated = [
        Condition("current runs", INCONCLUSIVE, f"{role} {run.id} is outdated: {run.outdated}", advice)
        for pair in pairs
        for role, run in pair._asdict().items()
        if run.outdated
    ]
    if not outdated:
        return conditions
    return outdated + [replace(each, verdict=INCONCLUSIVE) if each.verdict == FAIL else each for each in conditions]


def _not_judged(gate: GateSettings, cause: object) -> GateReport:
    baseline, candidate = (described(flatten(arm)) for arm in (gate.baseline, gate.candidate))
    return GateReport(gate.kind, baseline, candidate, [Comparison("", [], [unreadable(cause)])])


def _joined(*words: str) -> str:
    return " ".join(filter(None, words))
