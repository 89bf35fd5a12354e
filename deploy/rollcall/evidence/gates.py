"""Judges a gate of any kind on run folders."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollcall.evidence.arms import REPEAT_SETTINGS, Experiment, Pair, experiments
from rollcall.evidence.kernel_gate import MIN_GAIN, kernel_conditions
from rollcall.evidence.metrics_gate import FEWEST_SEEDS, fraction, metrics_conditions
from rollcall.evidence.paired_gate import PairedOutcomes, paired_conditions
from rollcall.evidence.run import Run, described
from rollcall.evidence.verdict import INCONCLUSIVE, Comparison, Condition, GateReport
from rollcall.spec import UserError
from rollcall.sweep.axes import combinations, flatten

Arm = tuple[str, Sequence[Run]]  # its name, and its runs


def judge_gate(gate: Mapping[str, Any], folders: Sequence[Path]) -> GateReport:
    """`gate` is a scenario's, and `folders` are its jobs'. What is missing or damaged makes it inconclusive."""
    try:
        runs = [Run(folder) for folder in folders]
    except (UserError, OSError) as error:
        return _not_judged(gate, error)
    return judge_runs(gate, runs)


def judge_runs(gate: Mapping[str, Any], runs: Sequence[Run], absent: Sequence[str] = ()) -> GateReport:
    """`absent` names the scenario's jobs that have no folder to read."""
    if absent:
        return _not_judged(gate, f"job {absent[0]} has not started, or its folder is damaged")
    picks = [flatten(pick) for pick in (gate["baseline"], *combinations(gate["candidate"]))]
    baseline, *candidates = ((described(pick), [run for run in runs if run.has(pick)]) for pick in picks)
    try:
        return judge_arms(gate, baseline, candidates, {name for pick in picks for name in pick})
    except (UserError, OSError) as error:
        return _not_judged(gate, error)


def judge_arms(gate: Mapping[str, Any], baseline: Arm, candidates: Sequence[Arm], arm: Collection[str]) -> GateReport:
    """`arm` names the settings in which the runs may differ. It passes only if every comparison does."""
    gate = {**gate, "min-gain": fraction(gate.get("min-gain", MIN_GAIN))}
    titled = [
        (_joined(name if len(candidates) > 1 else "", experiment.title), experiment)
        for name, runs in candidates
        for experiment in experiments(baseline[1], runs, arm)
    ]
    sound = [(title, experiment) for title, experiment in titled if not experiment.obstacles]
    comparisons = list((_by_prompt if gate["kind"] == "paired" else _by_step)(gate, sound))
    comparisons += [Comparison(title, each.jobs, each.obstacles) for title, each in titled if each.obstacles]
    return GateReport(gate["kind"], baseline[0], ", ".join(name for name, _ in candidates), comparisons)


def _by_prompt(gate: Mapping[str, Any], titled: list[tuple[str, Experiment]]) -> Iterator[Comparison]:
    outcomes = [PairedOutcomes.of(experiment.pairs) for _, experiment in titled]
    tests = sum(each.tests for each in outcomes)
    for (title, experiment), its in zip(titled, outcomes, strict=True):
        yield Comparison(title, experiment.jobs, experiment.notes + paired_conditions(its, tests, gate["min-gain"]))


def _by_step(gate: Mapping[str, Any], titled: list[tuple[str, Experiment]]) -> Iterator[Comparison]:
    total = sum(len(experiment.pairs) for _, experiment in titled)
    judge: Callable[[list[Pair]], Iterable[Condition]] = {
        "kernel": lambda pairs: kernel_conditions(pairs[0], gate["min-gain"], total),
        "metrics": lambda pairs: metrics_conditions(pairs, gate),
    }[gate["kind"]]
    for title, experiment in titled:
        together = gate["kind"] == "metrics" and len(experiment.pairs) >= FEWEST_SEEDS
        for pairs in [experiment.pairs] if together else [[pair] for pair in experiment.pairs]:
            settings = pairs[0].candidate.settings if len(pairs) < len(experiment.pairs) else {}
            repeat = described({name: settings[name] for name in REPEAT_SETTINGS if name in settings})
            conditions = [*experiment.notes, *judge(pairs)]
            yield Comparison(_joined(title, repeat), [run.id for pair in pairs for run in pair], conditions)


def _not_judged(gate: Mapping[str, Any], cause: object) -> GateReport:
    baseline, candidate = (described(flatten(gate[arm])) for arm in ("baseline", "candidate"))
    obstacle = Condition("readable runs", INCONCLUSIVE, str(cause))
    return GateReport(gate["kind"], baseline, candidate, [Comparison("", [], [obstacle])])


def _joined(*words: str) -> str:
    return " ".join(filter(None, words))
