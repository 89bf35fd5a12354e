"""Tests outcomes that are paired by prompt. Repeats of a prompt are not independent, so the prompt is the unit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy  # scipy.stats takes a second to load, which it does at its first use

from rollcall.evidence.intervals import Interval

_FEWEST_RESAMPLES = 2000
_RESAMPLES_IN_A_TAIL = 20
_NUMBERS_AT_ONCE = 2**21
_VALUES_BEYOND_A_PERCENTILE = 5
_LARGEST_EXACT_TOTAL = 50_000  # the time grows with its square
_DENOMINATORS = np.arange(1, 129)


def sign_flip_p(differences: np.ndarray) -> float:
    """Returns how often the sum is as far from 0 if each prompt's difference could have had either sign.

    It is exact for whole numbers and simple fractions, and for one yes-or-no outcome a prompt it is McNemar's.
    """
    differences = _as_whole_numbers(differences)
    differences = differences[differences != 0]
    if len(differences) < 2:
        return 1.0
    if np.any(differences % 1) or np.abs(differences).sum() > _LARGEST_EXACT_TOTAL:
        options = {"permutation_type": "samples", "batch": max(1, _NUMBERS_AT_ONCE // len(differences)), "rng": 0}
        return float(scipy.stats.permutation_test((differences,), np.sum, vectorized=True, **options).pvalue)
    chances: np.ndarray = np.ones(1)  # of each total of the positive differences
    for size, count in zip(*np.unique(np.abs(differences).astype(int), return_counts=True), strict=True):
        multiples = np.zeros(size * count + 1)
        multiples[::size] = scipy.stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = np.convolve(chances, multiples)
    lesser = int(min(differences[differences > 0].sum(), -differences[differences < 0].sum()))
    return min(1.0, 2 * float(chances[: lesser + 1].sum()))


def _as_whole_numbers(values: np.ndarray) -> np.ndarray:
    """Multiplies means of yes-or-no outcomes by their common denominator. Other values stay as they are."""
    multiples = np.unique(values)[:, None] * _DENOMINATORS
    whole = np.isclose(multiples, multiples.round(), rtol=0, atol=1e-12).all(0)
    return np.asarray((values * _DENOMINATORS[whole.argmax()]).round()) if whole.any() else values


def fewest_pairs_for(percentile: int) -> int:
    return _VALUES_BEYOND_A_PERCENTILE * 100 // (100 - percentile)


def percentile_changes(
    baseline: np.ndarray, candidate: np.ndarray, prompts: np.ndarray, percentiles: Sequence[int], alpha: float
) -> list[Interval]:
    """Gives each percentile's relative change, by a paired bootstrap. `prompts` numbers them in sending order.

    Requests that wait in one queue are slow together, so runs of neighbouring prompts are drawn as a block.
    """
    blocks = prompts // round((prompts.max() + 1) ** (1 / 3))
    count, shares = blocks.max() + 1, np.array(percentiles) / 100
    orders = [np.argsort(values) for values in (baseline, candidate)]

    def changes(drawn: np.ndarray, axis: int = -1) -> np.ndarray:
        times_drawn = np.array([np.bincount(row, minlength=count) for row in np.atleast_2d(drawn)], dtype=np.int32)
        found = []
        for values, order in zip((baseline, candidate), orders, strict=True):
            below = times_drawn[:, blocks[order]].cumsum(1, dtype=np.int32)
            ranks = np.ceil(shares[:, None] * below[:, -1]).astype(np.int32)
            found.append(values[order][[(below >= rank[:, None]).argmax(1) for rank in ranks]])
        return (found[1] / found[0] - 1).reshape(len(shares), *drawn.shape[:-1])

    bounds = scipy.stats.bootstrap(
        (np.arange(count),),
        changes,
        n_resamples=max(_FEWEST_RESAMPLES, round(2 * _RESAMPLES_IN_A_TAIL / alpha)),
        batch=max(1, _NUMBERS_AT_ONCE // len(baseline)),
        vectorized=True,
        confidence_level=1 - alpha,
        method="percentile",
        rng=0,
    ).confidence_interval
    return [Interval(*map(float, each)) for each in zip(changes(np.arange(count)), *bounds, strict=True)]


def percentile_of(values: np.ndarray, percentile: int) -> float:
    """Returns a percentile that is one of the values, as those of `percentile_changes` are."""
    return float(np.percentile(values, percentile, method="inverted_cdf"))
