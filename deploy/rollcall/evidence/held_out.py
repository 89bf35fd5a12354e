"""Estimates the change in a held-out score, which is significant only if it holds over problems and over seeds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollcall.checks.gate_needs import FEWEST_SEEDS
from rollcall.evidence.evaluations import Evaluation
from rollcall.evidence.figures import change
from rollcall.evidence.intervals import ALPHA, Interval, independent_mean, student_p
from rollcall.evidence.paired import sign_flip_p
from rollcall.evidence.verdict import ALIKE, BETTER, INCONCLUSIVE, NOTE, WORSE, Condition

Seeds = Sequence[tuple[Evaluation, Evaluation]]  # for each seed, the baseline's and the candidate's


class Unpaired(NamedTuple):
    baseline: int
    candidate: int


@dataclass(frozen=True)
class HeldOut:
    """Holds mean scores, with a row for each seed and a column for each problem. Copies of one count once."""

    baseline: np.ndarray  # NaN where there is no score
    candidate: np.ndarray
    name: str = "accuracy"

    @classmethod
    def of(cls, seeds: Seeds, k: int = 0) -> HeldOut:
        """Averages each problem's scores for each seed and arm. With `k`, a problem's score is its pass@k."""
        every = [evaluation.pass_at(k) for both in seeds for evaluation in both]
        problems = np.unique(np.concatenate([each.problems for each in every]))
        means = np.array([_means(each, problems) for each in every])
        is_accuracy = all(np.isin(np.nan_to_num(each.scores), (0, 1)).all() for each in every)
        return cls(means[0::2], means[1::2], f"pass@{k}" if k else "accuracy" if is_accuracy else "mean score")

    @property
    def paired(self) -> np.ndarray:
        return np.asarray(~np.isnan(self.candidate - self.baseline))

    @property
    def unpaired(self) -> Unpaired:
        return Unpaired(*(int((~np.isnan(side) & ~self.paired).sum()) for side in (self.baseline, self.candidate)))

    def by_problem(self, scores: np.ndarray) -> np.ndarray:
        return _paired_means(scores.T, self.paired.T)

    def by_seed(self, scores: np.ndarray) -> np.ndarray:
        return _paired_means(scores, self.paired)

    def interval(self, alpha: float = ALPHA) -> Interval:
        """Returns the wider of the interval over problems and, where there are enough seeds, that over seeds."""
        differences = self.candidate - self.baseline
        problems, seeds = self.by_problem(differences), self.by_seed(differences)
        units = [problems] * (len(problems) > 1) + [seeds] * (len(seeds) >= FEWEST_SEEDS)
        reach = max((independent_mean(values, alpha).reach for values in units), default=0.0)
        return Interval.around(float(problems.mean()), reach)

    def change(self, tests: int, doubt: str = "") -> Condition:
        """Tests the change in score, at a risk that is shared among `tests`.

        With too few seeds, the finding holds only for the very models that were scored. A `doubt` is a reason why the
        figures allow no finding.
        """
        differences = self.candidate - self.baseline
        problems, seeds = self.by_problem(differences), self.by_seed(differences)
        p = max(sign_flip_p(problems), student_p(seeds) if len(seeds) >= FEWEST_SEEDS else 0.0)
        corrected, interval = min(1.0, p * tests), self.interval(ALPHA / tests)
        finding = ALIKE if corrected > ALPHA else BETTER if interval.estimate > 0 else WORSE
        finding = INCONCLUSIVE if doubt else finding
        before, after = (float(self.by_problem(side).mean()) for side in (self.baseline, self.candidate))
        ups, downs = int((problems > 1e-12).sum()), int((problems < -1e-12).sum())
        found = {"finding": finding, "p": p, "p_corrected": corrected, "up": ups, "down": downs, "seeds": len(seeds)}
        found |= {"baseline": before, "candidate": after, "by_seed": seeds.tolist()}
        figures = f"{before:.3f} → {after:.3f}"
        if interval.reach > 1e-9 * abs(interval.estimate):  # without a spread, an interval would claim certainty
            found["difference"] = interval
            figures += f", {change(interval, False)}"
        figures += f"; {ups:,} up, {downs:,} down"
        figures += f"; by seed {seeds.min():+.3g} to {seeds.max():+.3g}" * (len(seeds) > 1)
        figures += f"; {'corrected ' * (tests > 1)}p = {corrected:.2g}: {finding}"
        if doubt:
            figures += f", since {doubt}"
        elif finding != ALIKE and len(seeds) < FEWEST_SEEDS:
            figures += f" in {'this run' if len(seeds) == 1 else 'these runs'}, which another seed may not repeat"
        rule = f"a sign-flip test over problems and, from {FEWEST_SEEDS} seeds on, a t-test over seeds; both must hold"
        return Condition(self.name, NOTE, figures, rule, found)


def _means(evaluation: Evaluation, problems: np.ndarray) -> np.ndarray:
    scored = ~np.isnan(evaluation.scores)
    places = problems.searchsorted(evaluation.problems[scored])
    totals, counts = (np.bincount(places, each, len(problems)) for each in (evaluation.scores[scored], None))
    return np.asarray(totals / np.where(counts, counts, np.nan))


def _paired_means(scores: np.ndarray, paired: np.ndarray) -> np.ndarray:
    """Returns the mean of each row that has a pair."""
    counts = paired.sum(1)
    return np.asarray(np.where(paired, scores, 0).sum(1)[counts > 0] / counts[counts > 0])
