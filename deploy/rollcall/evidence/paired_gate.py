"""Arms compared prompt by prompt: a win is significantly better in one measure, and significantly worse in none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollcall.evidence.arms import Pair
from rollcall.evidence.figures import amount, change, counted
from rollcall.evidence.intervals import ALPHA, independent_mean
from rollcall.evidence.outcomes import read_outcomes
from rollcall.evidence.paired import fewest_pairs_for, percentile_changes, percentile_of, sign_flip_p
from rollcall.evidence.verdict import FAIL, INCONCLUSIVE, NOTE, PASS, Condition
from rollcall.spec.serving import RequestRecord

PERCENTILES = (50, 95, 99)
MOST_UNPAIRED = 0.05
BETTER, WORSE, ALIKE = "significantly better", "significantly worse", "no significant difference"


class _Values(NamedTuple):
    baseline: np.ndarray
    candidate: np.ndarray
    prompts: np.ndarray  # numbered from 0, in the order of sending


@dataclass
class PairedOutcomes:
    records: list[tuple[RequestRecord, RequestRecord]]
    unpaired: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> PairedOutcomes:
        records, alone = [], np.zeros(2, dtype=int)
        for pair in pairs:
            ours, theirs = map(read_outcomes, pair)
            records += [(record, theirs[key]) for key, record in ours.items() if key in theirs]
            alone += len(ours.keys() - theirs.keys()), len(theirs.keys() - ours.keys())
        return cls(records, (int(alone[0]), int(alone[1])))

    def values(self, of: Callable[[RequestRecord], float | None]) -> _Values:
        """Of the pairs in which both have one."""
        numbers: dict[str, int] = {}
        rows = [
            (*both, numbers.setdefault(ours.prompt, len(numbers)))
            for ours, theirs in self.records
            if None not in (both := (of(ours), of(theirs)))
        ]
        baseline, candidate, prompts = np.array(rows, dtype=float).reshape(-1, 3).T
        return _Values(baseline, candidate, prompts.astype(int))

    @property
    def tests(self) -> int:
        scores, failures = self.values(_score), self.values(_failed)
        has_failures = failures.baseline.any() or failures.candidate.any()
        return bool(scores.prompts.size) + bool(has_failures) + len(_percentiles(self.values(_latency)))


def paired_conditions(outcomes: PairedOutcomes, tests: int, min_gain: float) -> list[Condition]:
    """`tests` counts those of all arms, which share the 5% risk equally (Bonferroni)."""
    pairing = _pairing(outcomes)
    if not outcomes.records or pairing.name == "refused":
        return [pairing]
    tests = max(tests, 1)
    measures = list(_measures(outcomes, tests, min_gain))
    found = {
        finding: [each.name for each in measures if each.values.get("finding") == finding]
        for finding in (WORSE, BETTER)
    }
    summary = "; ".join(f"{finding} in {', '.join(names)}" for finding, names in found.items() if names)
    verdict = FAIL if found[WORSE] else PASS if found[BETTER] else INCONCLUSIVE
    rule = f"better in one measure and worse in none; {counted(tests, 'test')} in all share a 5% risk"
    return [pairing, *measures, Condition("a win", verdict, summary or ALIKE, rule, {"tests": tests})]


def _pairing(outcomes: PairedOutcomes) -> Condition:
    for ours, theirs in outcomes.records:
        if ours.input_sha256 != theirs.input_sha256:
            figures = f"the arms were given different inputs for {ours.prompt!r}, repeat {ours.repeat}"
            return Condition("refused", INCONCLUSIVE, figures, "identical inputs within a repeat")
    paired, (ours_alone, theirs_alone) = len(outcomes.records), outcomes.unpaired
    # A time or a score that one side lacks leaves that measure, where it could hide the slow or the wrong.
    lopsided = sum(any((of(a) is None) != (of(b) is None) for of in (_score, _latency)) for a, b in outcomes.records)
    figures = f"{counted(paired, 'pair')}; unpaired: {ours_alone:,} of the baseline, {theirs_alone:,} of the candidate"
    if lopsided:
        figures += f"; {lopsided:,} with a time or score on one side only"
    if not paired + ours_alone + theirs_alone:
        figures = "the runs have neither requests.jsonl nor an evaluation; add `eval`, or use a gate on metrics"
    enough = paired and ours_alone + theirs_alone + lopsided <= MOST_UNPAIRED * paired
    rule = f"paired by prompt and repeat, with at most {MOST_UNPAIRED:.0%} left over"
    values = {
        "pairs": paired,
        "unpaired_baseline": ours_alone,
        "unpaired_candidate": theirs_alone,
        "lopsided": lopsided,
    }
    return Condition("outcomes", PASS if enough else INCONCLUSIVE, figures, rule, values)


def _measures(outcomes: PairedOutcomes, tests: int, min_gain: float) -> Iterator[Condition]:
    scores, failures = outcomes.values(_score), outcomes.values(_failed)
    if scores.prompts.size:
        is_accuracy = np.isin([scores.baseline, scores.candidate], (0, 1)).all()
        yield _mean("accuracy" if is_accuracy else "mean score", scores, tests, better_sign=1)
    if failures.baseline.any() or failures.candidate.any():
        yield _mean("failed requests", failures, tests, better_sign=-1)
    yield from _latencies(outcomes.values(_latency), tests, min_gain)
    cached, sent = outcomes.values(lambda each: each.cached_tokens), outcomes.values(lambda each: each.prompt_tokens)
    if cached.prompts.size and sent.baseline.sum() and sent.candidate.sum():
        shares = cached.baseline.sum() / sent.baseline.sum(), cached.candidate.sum() / sent.candidate.sum()
        yield Condition("cached prompt tokens", NOTE, "{:.1%} → {:.1%}".format(*shares))


def _mean(name: str, values: _Values, tests: int, better_sign: int) -> Condition:
    differences = values.candidate - values.baseline
    totals, sizes = np.bincount(values.prompts, differences), np.bincount(values.prompts)
    p, mean = sign_flip_p(totals), float(differences.mean())
    corrected = min(1.0, p * tests)
    finding = ALIKE if corrected > ALPHA else BETTER if mean * better_sign > 0 else WORSE
    ups, downs = int((differences > 0).sum()), int((differences < 0).sum())
    found = {"finding": finding, "p": p, "p_corrected": corrected, "up": ups, "down": downs}
    found |= {"baseline": values.baseline.mean(), "candidate": values.candidate.mean()}
    figures = f"{values.baseline.mean():.3f} → {values.candidate.mean():.3f}"
    if len(totals) > 1 and differences.any():
        # Each prompt's pull on the mean, which allows for prompts with more repeats than others.
        found["difference"] = interval = independent_mean(mean + (totals - mean * sizes) / sizes.mean(), ALPHA / tests)
        figures += f", {change(interval, False)}"
    figures += f"; {ups:,} up, {downs:,} down; corrected p = {corrected:.2g}: {finding}"
    return Condition(name, NOTE, figures, "a sign-flip test over prompts, exact for yes-or-no outcomes", found)


def _latencies(values: _Values, tests: int, min_gain: float) -> Iterator[Condition]:
    tested, alpha = _percentiles(values), ALPHA / tests
    intervals = dict(zip(tested, percentile_changes(*values, tested, alpha), strict=True)) if tested else {}
    rule = f"the whole {100 * (1 - alpha):.4g}% bootstrap interval is over {100 * min_gain:g}% from the baseline"
    for percentile in PERCENTILES if values.prompts.size else ():
        name = f"latency p{percentile}"
        before, after = (percentile_of(side, percentile) for side in (values.baseline, values.candidate))
        figures, found = f"{amount('_s', before)} → {amount('_s', after)}", {"baseline": before, "candidate": after}
        if (interval := intervals.get(percentile)) is None:
            yield Condition(name, NOTE, f"{figures}; not tested", f"needs {fewest_pairs_for(percentile)} pairs", found)
            continue
        finding = BETTER if interval.high < -min_gain else WORSE if interval.low > min_gain else ALIKE
        figures += f", {change(interval, True)}: {finding}"
        yield Condition(name, NOTE, figures, rule, {**found, "change": interval, "finding": finding})


def _percentiles(latencies: _Values) -> list[int]:
    """Those that there are enough pairs, and enough prompts to draw from, to test."""
    prompts = len(set(latencies.prompts))
    return [each for each in PERCENTILES if prompts >= 30 and len(latencies.prompts) >= fewest_pairs_for(each)]


def _score(record: RequestRecord) -> float | None:
    return None if record.error else record.score


def _latency(record: RequestRecord) -> float | None:
    return None if record.error else record.latency_s


def _failed(record: RequestRecord) -> float:
    return float(bool(record.error))
