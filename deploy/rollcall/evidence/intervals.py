"""Gives confidence intervals for the mean of an autocorrelated series, such as a run's steps."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, special

ALPHA = 0.05
_FEWEST_COSINES = 4
FEWEST_VALUES = _FEWEST_COSINES + 1
# Two runs of one job differ by their node and their hour, which no step of either shows. This allows for a deviation
# of 2% in each run's speed, at a risk of 5%.
RUN_TO_RUN = 1.645 * math.sqrt(2) * 0.02
_ERRORS_OF_CORRELATION = 1.0  # a short series always looks less correlated than it is
_HIGHEST_CORRELATION = 0.999
_BATCHES = 24


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    @classmethod
    def around(cls, estimate: float, reach: float) -> Interval:
        return cls(estimate, estimate - reach, estimate + reach)

    @property
    def reach(self) -> float:
        return (self.high - self.low) / 2

    def over(self, divisor: float) -> Interval:
        return Interval(*(value / divisor for value in self))


def correlated_mean(series: np.ndarray, alpha: float = ALPHA, trim: float = 0.0) -> Interval:
    """Gives Student's interval on the series' √n slowest cosines (the equal-weighted cosine estimator).

    Slow swings are what correlation adds to a mean's variance, so only they are measured. `trim` leaves that share out
    at each end, for timings, where one hiccup would hide everything else.
    """
    count = len(series)
    cut = int(trim * count)
    ordered = np.sort(series)[cut : count - cut]
    influence = series.clip(ordered[0], ordered[-1]) * count / len(ordered)
    cosines = fft.dct(influence - influence[0], norm="ortho")[1 : _cosines(count) + 1]
    return _student(ordered.mean(), math.sqrt(np.mean(cosines**2) / count), len(cosines), alpha)


def drifting_mean(series: np.ndarray, alpha: float = ALPHA, trim: float = 0.0) -> Interval:
    """Widens `correlated_mean` for swings that are slower than the series is long, which it cannot see.

    They are inferred from how alike neighbours are, as in an AR(1) series. It is for claiming a gain: a test for harm
    would get more lenient the more steadily the harm grows.
    """
    if len(series) >= 4 * _BATCHES:  # drift that hides under the noise of single values shows in their batches' means
        batches = np.array([batch.mean() for batch in np.array_split(series, _BATCHES)])
        return Interval.around(correlated_mean(series, alpha, trim).estimate, drifting_mean(batches, alpha, trim).reach)
    count, interval = len(series), correlated_mean(series, alpha, trim)
    values = series.clip(*np.sort(series)[[int(trim * count), -1 - int(trim * count)]])
    if not 0 < (variance := float(values.var())) < math.inf:
        return interval
    seen = 1 - float(np.sum(np.diff(values) ** 2)) / (2 * count * variance)
    rho = min(max(0, seen + _ERRORS_OF_CORRELATION * math.sqrt(max(0, 1 - seen**2) / count)), _HIGHEST_CORRELATION)
    of_mean = (1 + rho) / (1 - rho) - 2 * rho * (1 - rho**count) / (count * (1 - rho) ** 2)
    angles = np.pi * np.arange(1, _cosines(count) + 1) / count
    of_cosines = np.mean((1 - rho**2) / (1 - 2 * rho * np.cos(angles) + rho**2))
    return Interval.around(interval.estimate, interval.reach * math.sqrt(max(1, of_mean / of_cosines)))


def independent_mean(values: np.ndarray, alpha: float = ALPHA) -> Interval:
    return _student(values.mean(), values.std(ddof=1) / math.sqrt(len(values)), len(values) - 1, alpha)


def student_p(values: np.ndarray) -> float:
    """Returns the two-sided p-value for a mean of 0."""
    if not (error := values.std(ddof=1) / math.sqrt(len(values))):
        return 0.0 if values.mean() else 1.0
    return float(2 * special.stdtr(len(values) - 1, -abs(values.mean()) / error))


def _cosines(count: int) -> int:
    return max(_FEWEST_COSINES, round(math.sqrt(count)))


def _student(estimate: float, error: float, freedom: int, alpha: float) -> Interval:
    reach = float(special.stdtrit(freedom, 1 - alpha / 2) * error)
    return Interval.around(float(estimate), reach)
