"""Replays compared by request: a win is significantly better in one measure, and significantly worse in none."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollcall.evidence.arms import Pair
from rollcall.evidence.failed_samples import MOST_FAILED
from rollcall.evidence.figures import amount, change
from rollcall.evidence.intervals import ALPHA, RUN_TO_RUN, correlated_mean, drifting_mean, independent_mean
from rollcall.evidence.outcomes import read_outcomes
from rollcall.evidence.paired import fewest_pairs_for, percentile_changes, percentile_of, sign_flip_p
from rollcall.evidence.verdict import ALIKE, BETTER, FAIL, INCONCLUSIVE, NOTE, PASS, WORSE, Condition
from rollcall.spec.serving import RequestRecord
from rollcall.wording import plural

PERCENTILES = (50, 95, 99)
FEWEST_PROMPTS = 30
MOST_UNPAIRED = 0.05


class _Values(NamedTuple):
    baseline: np.ndarray
    candidate: np.ndarray
    prompts: np.ndarray  # numbered from 0, in the order of sending


@dataclass
class PairedOutcomes:
    records: list[tuple[RequestRecord, RequestRecord]]
    unpaired: tuple[int, int] = (0, 0)
    runs: int = 1  # of each arm

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> PairedOutcomes:
        records, alone = [], np.zeros(2, dtype=int)
        for ours, theirs in (map(read_outcomes, pair) for pair in pairs):
            records += [(record, theirs[key]) for key, record in ours.items() if key in theirs]
            alone += len(ours.keys() - theirs.keys()), len(theirs.keys() - ours.keys())
        return cls(records, (int(alone[0]), int(alone[1])), len(pairs))

    def values(self, of: Callable[[RequestRecord], float | None], copies_as_one: bool = False) -> _Values:
        """Returns the values of the pairs in which both sides have one."""
        numbers: dict[str, int] = {}
        inputs = {ours.prompt: ours.input_sha256 for ours, _ in self.records} if copies_as_one else {}
        rows = [
            (*both, numbers.setdefault(inputs.get(ours.prompt) or ours.prompt, len(numbers)))
            for ours, theirs in self.records
            if None not in (both := (of(ours), of(theirs)))
        ]
        baseline, candidate, prompts = np.array(rows, dtype=float).reshape(-1, 3).T
        return _Values(baseline, candidate, prompts.astype(int))

    @property
    def tests(self) -> int:
        scores, failures = self.values(_score), self.values(_failed)
        has_failures = failures.baseline.any() or failures.candidate.any()
        percentiles = _percentiles(self.values(_latency))
        return bool(scores.prompts.size) + bool(has_failures) + bool(percentiles) + len(percentiles)


def paired_conditions(outcomes: PairedOutcomes, tests: int, min_gain: float) -> list[Condition]:
    """Judges paired requests. `tests` counts the tests of all arms, which share the 5% risk equally (Bonferroni)."""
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
    rule = f"better in one measure and worse in none, at a risk of 5% over {plural(tests, 'test')}"
    return [
        pairing,
        *_many_failed(outcomes),
        *measures,
        Condition("result", verdict, summary or ALIKE, rule, {"tests": tests}),
    ]


def _pairing(outcomes: PairedOutcomes) -> Condition:
    for ours, theirs in outcomes.records:
        if ours.input_sha256 != theirs.input_sha256:
            figures = f"the arms were given different inputs for {ours.prompt!r}, repeat {ours.repeat}"
            return Condition("refused", INCONCLUSIVE, figures, "identical inputs within a repeat")
    paired, (ours_alone, theirs_alone) = len(outcomes.records), outcomes.unpaired
    # A time or a score that one side lacks leaves that measure, where it could hide the slow or the wrong.
    lopsided = sum(any((of(a) is None) != (of(b) is None) for of in (_score, _latency)) for a, b in outcomes.records)
    figures = f"{plural(paired, 'pair')}; unpaired: {ours_alone:,} of the baseline, {theirs_alone:,} of the candidate"
    if lopsided:
        figures += f"; {lopsided:,} with a time or score on one side only"
    if not paired + ours_alone + theirs_alone:
        figures = "the runs have no requests.jsonl, which only a `replay` writes"
    enough = paired and ours_alone + theirs_alone + lopsided <= MOST_UNPAIRED * paired
    rule = f"paired by prompt and repeat, with at most {MOST_UNPAIRED:.0%} left over"
    values = {
        "pairs": paired,
        "unpaired_baseline": ours_alone,
        "unpaired_candidate": theirs_alone,
        "lopsided": lopsided,
    }
    return Condition("outcomes", PASS if enough else INCONCLUSIVE, figures, rule, values)


def _many_failed(outcomes: PairedOutcomes) -> Iterator[Condition]:
    """Judges the share of requests that failed.

    Even where both arms fail alike, the requests that are left may be only the easy ones.
    """
    failures = outcomes.values(_failed)
    ours, theirs, sent = int(failures.baseline.sum()), int(failures.candidate.sum()), len(failures.prompts)
    if ours or theirs:
        verdict = PASS if max(ours, theirs) <= MOST_FAILED * sent else INCONCLUSIVE
        figures, rule = f"{ours:,} → {theirs:,} of {sent:,} failed", f"at most {MOST_FAILED:.0%} of an arm's may fail"
        yield Condition("requests", verdict, figures, rule, {"baseline": ours, "candidate": theirs})


def _measures(outcomes: PairedOutcomes, tests: int, min_gain: float) -> Iterator[Condition]:
    scores = outcomes.values(_score, copies_as_one=True)
    if scores.prompts.size:
        is_accuracy = np.isin([scores.baseline, scores.candidate], (0, 1)).all()
        sizes = np.bincount(scores.prompts)
        baseline, candidate = (np.bincount(scores.prompts, side) / sizes for side in scores[:2])
        means = _Values(baseline, candidate, np.arange(len(sizes)))
        yield _mean("accuracy" if is_accuracy else "mean score", means, tests, better_sign=1)
    failures = outcomes.values(_failed)
    if failures.baseline.any() or failures.candidate.any():
        yield _mean("failed requests", failures, tests, better_sign=-1)
    yield from _latencies(outcomes.values(_latency), tests, min_gain, outcomes.runs)
    cached, sent = outcomes.values(lambda each: each.cached_tokens), outcomes.values(lambda each: each.prompt_tokens)
    if cached.prompts.size and sent.baseline.sum() and sent.candidate.sum():
        shares = cached.baseline.sum() / sent.baseline.sum(), cached.candidate.sum() / sent.candidate.sum()
        yield Condition("cached prompt tokens", NOTE, "{:.1%} → {:.1%}".format(*shares))


def _mean(name: str, values: _Values, tests: int, better_sign: int) -> Condition:
    differences = values.candidate - values.baseline
    totals = np.bincount(values.prompts, differences)
    p, mean = sign_flip_p(totals), float(differences.mean())
    corrected = min(1.0, p * tests)
    finding = ALIKE if corrected > ALPHA else BETTER if mean * better_sign > 0 else WORSE
    ups, downs = int((differences > 0).sum()), int((differences < 0).sum())
    found = {"finding": finding, "p": p, "p_corrected": corrected, "up": ups, "down": downs}
    found |= {"baseline": values.baseline.mean(), "candidate": values.candidate.mean()}
    figures = f"{values.baseline.mean():.3f} → {values.candidate.mean():.3f}"
    pulls = _pulls(values)
    if np.ptp(pulls) > 1e-9 * np.abs(pulls).max():  # without a spread, an interval would claim certainty
        found["difference"] = interval = independent_mean(pulls, ALPHA / tests)
        figures += f", {change(interval, False)}"
    figures += f"; {ups:,} up, {downs:,} down; {'corrected ' * (tests > 1)}p = {corrected:.2g}: {finding}"
    return Condition(name, NOTE, figures, "a sign-flip test over prompts, exact for yes-or-no outcomes", found)


def _latencies(values: _Values, tests: int, min_gain: float, runs: int) -> Iterator[Condition]:
    if not values.prompts.size:
        return
    sides, alpha, percentiles = (values.baseline, values.candidate), ALPHA / tests, _percentiles(values)
    measures = {"mean": [side.mean() for side in sides]}
    measures |= {f"p{each}": [percentile_of(side, each) for side in sides] for each in PERCENTILES}
    intervals, least_gain = {}, 0.0
    if percentiles:
        drift = drifting_mean(_pulls(_Values(np.log(sides[0]), np.log(sides[1]), values.prompts)), alpha).reach
        least_gain = math.hypot(drift, RUN_TO_RUN / math.sqrt(runs))
        intervals["mean"] = correlated_mean(_pulls(values), alpha).over(values.baseline.mean())
        changes = percentile_changes(*values, percentiles, alpha)
        intervals |= {f"p{each}": interval for each, interval in zip(percentiles, changes, strict=True)}
    rule = f"the whole {100 * (1 - alpha):.4g}% interval is over {100 * min_gain:g}% from the baseline"
    rule += f", and a gain is over the {least_gain:.1%} that drift or a faster node could give"
    for name, (before, after) in measures.items():
        figures, found = f"{amount('_s', before)} → {amount('_s', after)}", {"baseline": before, "candidate": after}
        if (interval := intervals.get(name)) is None:
            yield Condition(f"latency {name}", NOTE, f"{figures}; too few requests to test", "", found)
            continue
        is_gain = interval.high < -min_gain and interval.estimate < -least_gain
        finding = BETTER if is_gain else WORSE if interval.low > min_gain else ALIKE
        figures += f", {change(interval, True)}: {finding}"
        yield Condition(f"latency {name}", NOTE, figures, rule, {**found, "change": interval, "finding": finding})


def _percentiles(latencies: _Values) -> list[int]:
    """Picks the percentiles that there are enough pairs and prompts to test. The mean is tested with them."""
    if len(set(latencies.prompts)) < FEWEST_PROMPTS:
        return []
    return [each for each in PERCENTILES if len(latencies.prompts) >= fewest_pairs_for(each)]


def _pulls(values: _Values) -> np.ndarray:
    """Returns one value for each prompt, with the mean and the prompt-clustered error of all repeats' differences."""
    differences = values.candidate - values.baseline
    totals, sizes = np.bincount(values.prompts, differences), np.bincount(values.prompts)
    return np.asarray(differences.mean() + (totals - differences.mean() * sizes) / sizes.mean())


def _score(record: RequestRecord) -> float | None:
    return None if record.error else record.score


def _latency(record: RequestRecord) -> float | None:
    return None if record.error else record.latency_s


def _failed(record: RequestRecord) -> float:
    return float(bool(record.error))
