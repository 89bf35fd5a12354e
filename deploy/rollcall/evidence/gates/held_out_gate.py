"""Judges whether one arm learns better than another, by the paired scores of their last evaluations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from rollcall.checks.gate_needs import FEWEST_SEEDS
from rollcall.evidence.gates.paired_gate import MOST_UNPAIRED
from rollcall.evidence.held_out import HeldOut, Seeds
from rollcall.evidence.verdict import ALIKE, BETTER, FAIL, INCONCLUSIVE, PASS, WORSE, Condition
from rollcall.spec.eval_sets import Measure
from rollcall.wording import plural

ADD_SEEDS = f"it takes {FEWEST_SEEDS} seeds to tell an arm from a lucky run, such as `seed: [0, 1, 2]`"


def conditions_of_measures(
    seeds: Mapping[Measure, Seeds], comparisons: int, fewest: int = FEWEST_SEEDS
) -> Iterator[Condition]:
    """Judges each set and each pass@k on its own, so that a large set cannot hide a loss on a small one."""
    tests = comparisons * len(seeds)
    judged = {measure: list(held_out_conditions(its, tests, measure.k, fewest)) for measure, its in seeds.items()}
    if len(judged) == 1:
        yield from judged.popitem()[1]
        return
    results = {}
    for measure, conditions in judged.items():
        results[" ".join(filter(None, [measure.set, f"pass@{measure.k}" * bool(measure.k)])) or "mean"] = conditions[-1]
        for each in conditions:
            if each.name != "result" and not (measure.k and each.verdict == PASS):
                yield replace(each, name=f"{measure.set} {each.name}".strip())
    found = {name: each for name, each in results.items() if each.figures != ALIKE}
    verdicts = {each.verdict for each in found.values()}
    verdict = FAIL if FAIL in verdicts else PASS if verdicts == {PASS} else INCONCLUSIVE
    figures = "; ".join(f"{name}: {each.figures}" for name, each in found.items()) or ALIKE
    rule = f"better in one measure and worse in none, at a risk of 5% over {plural(tests, 'test')}"
    yield Condition("result", verdict, figures, rule, {"tests": tests})


def held_out_conditions(seeds: Seeds, tests: int, k: int = 0, fewest: int = FEWEST_SEEDS) -> Iterator[Condition]:
    """Judges one held-out measure.

    `tests` counts the gate's comparisons, which share the 5% risk equally (Bonferroni).
    """
    scores = HeldOut.of(seeds, k)
    yield (pairing := _pairing(scores))
    if not scores.paired.any():
        return
    yield (measure := scores.change(tests))
    finding, count = measure.values["finding"], measure.values["seeds"]
    verdict = {BETTER: PASS, WORSE: FAIL, ALIKE: INCONCLUSIVE}[finding]
    figures = finding if finding == ALIKE else f"{finding} in {measure.name}, over {plural(count, 'seed')}"
    if count < fewest:
        verdict, figures = INCONCLUSIVE, f"{plural(count, 'seed')}; {ADD_SEEDS}"
    elif pairing.verdict != PASS:
        verdict, figures = INCONCLUSIVE, "too few of the problems are paired"
    elif finding != ALIKE and not survives_failures(seeds, tests, finding, k):
        verdict, figures = INCONCLUSIVE, f"{finding} among the scored samples, but those that failed could undo that"
    rule = f"significantly better over at least {plural(fewest, 'seed')}, at a risk of 5% over {plural(tests, 'test')}"
    yield Condition("result", verdict, figures, rule, {"tests": tests})


def _pairing(scores: HeldOut) -> Condition:
    paired, alone = int(scores.paired.sum()), scores.unpaired
    problems = int(scores.paired.any(0).sum())
    figures = f"{plural(problems, 'problem')} in {plural(len(scores.paired), 'seed')}; "
    figures += f"unpaired: {alone.baseline:,} of the baseline, {alone.candidate:,} of the candidate"
    rule = f"paired by problem and seed, with at most {MOST_UNPAIRED:.0%} left over; copies of a problem count once"
    values = {"pairs": paired, "problems": problems}
    values |= {"unpaired_baseline": alone.baseline, "unpaired_candidate": alone.candidate}
    enough = paired and sum(alone) <= MOST_UNPAIRED * paired
    return Condition("outcomes", PASS if enough else INCONCLUSIVE, figures, rule, values)


def survives_failures(seeds: Seeds, tests: int, finding: str, k: int = 0) -> bool:
    """Says whether a finding holds whatever the failed samples would have scored, since failures may not be random."""
    scores = np.concatenate([evaluation.scores for both in seeds for evaluation in both])
    if not np.isnan(scores).any():
        return True
    lowest, highest = np.nanmin(scores), np.nanmax(scores)
    ours, theirs = (highest, lowest) if finding == BETTER else (lowest, highest)
    adverse = [(baseline.with_failed_as(ours), candidate.with_failed_as(theirs)) for baseline, candidate in seeds]
    return bool(HeldOut.of(adverse, k).change(tests).values["finding"] == finding)
