"""Confidence intervals for the mean of a series whose neighbouring values are correlated, as a run's steps are."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, special

ALPHA = 0.05
_FEWEST_COSINES = 4
FEWEST_VALUES = _FEWEST_COSINES + 1


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    def over(self, divisor: float) -> Interval:
        return Interval(*(value / divisor for value in self))


def correlated_mean(series: np.ndarray, alpha: float = ALPHA, trim: float = 0.0) -> Interval:
    """Student's interval on the series' √n slowest cosines (the equal-weighted cosine estimator).

    Slow swings are what correlation adds to a mean's variance, so only they are measured. `trim` leaves that share out
    at each end, for timings, where one hiccup would hide everything else.
    """
    count = len(series)
    cut = int(trim * count)
    ordered = np.sort(series)[cut : count - cut]
    influence = series.clip(ordered[0], ordered[-1]) * count / len(ordered)
    cosines = fft.dct(influence - influence[0], norm="ortho")[1 : max(_FEWEST_COSINES, round(math.sqrt(count))) + 1]
    return _student(ordered.mean(), math.sqrt(np.mean(cosines**2) / count), len(cosines), alpha)


def independent_mean(values: np.ndarray, alpha: float = ALPHA) -> Interval:
    return _student(values.mean(), values.std(ddof=1) / math.sqrt(len(values)), len(values) - 1, alpha)


def _student(estimate: float, error: float, freedom: int, alpha: float) -> Interval:
    reach = float(special.stdtrit(freedom, 1 - alpha / 2) * error)
    return Interval(float(estimate), float(estimate) - reach, float(estimate) + reach)
