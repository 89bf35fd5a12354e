import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from tests.support.runs import noise
from tests.support.simulations import a_router_wins, held_out_wins, kernel_wins, rewards_win, steps_win, training_helps

from rollcall.evidence.intervals import correlated_mean, independent_mean
from rollcall.evidence.paired import percentile_changes, percentile_of, sign_flip_p

quickly = settings(derandomize=True, deadline=None, database=None, max_examples=40)


@quickly
@given(st.integers(0, 300), st.integers(1, 300))
def test_with_one_outcome_a_prompt_the_test_is_mcnemars(ups, downs):
    differences = np.array([1.0] * ups + [-1.0] * downs + [0.0] * 7)
    assert sign_flip_p(differences) == pytest.approx(stats.binomtest(ups, ups + downs).pvalue)


@quickly
@given(st.lists(st.integers(-4, 4), min_size=1, max_size=9), st.sampled_from([1, 0.25]))
def test_the_test_counts_every_way_to_flip_the_signs(totals, unit):
    sums = [abs(np.dot(signs, totals)) for signs in itertools.product((-1, 1), repeat=len(totals))]
    assert sign_flip_p(np.array(totals, dtype=float) * unit) == pytest.approx(
        np.mean(np.array(sums) >= abs(sum(totals)))
    )


def test_the_interval_allows_for_correlation_where_the_plain_one_does_not():
    rng = np.random.default_rng(0)
    series = [noise(rng, 100, 1.0, 0.6) for _ in range(1000)]
    ours, plain = (
        np.mean([it.low < 0 < it.high for it in map(of, series)]) for of in (correlated_mean, independent_mean)
    )
    assert 0.92 < ours < 0.98
    assert plain < 0.75


def test_a_constant_series_has_no_spread():
    assert correlated_mean(np.full(19, 0.25)) == (0.25, 0.25, 0.25)


def test_percentile_changes_are_numpys_and_keep_the_pairing():
    rng = np.random.default_rng(0)
    baseline, prompts = rng.lognormal(0, 1, 200), np.arange(200) % 100
    for interval in percentile_changes(baseline, 0.9 * baseline, prompts, (50, 95), 0.05):
        assert interval == pytest.approx([-0.1] * 3)
    other = rng.lognormal(0, 1, 200)
    (median,) = percentile_changes(baseline, other, prompts, (50,), 0.05)
    assert median.estimate == pytest.approx(percentile_of(other, 50) / percentile_of(baseline, 50) - 1)
    assert median.low < median.estimate < median.high


@pytest.mark.parametrize("wins", [kernel_wins, steps_win])
def test_identical_arms_rarely_win_on_drifting_timings_and_a_tenth_less_time_mostly_does(wins):
    assert wins(600, gain=0.0, deviation=0.05, correlation=0.8, spread=0.02) <= 0.05
    assert wins(600, gain=0.0, deviation=0.03, correlation=0.0, spread=0.02) <= 0.05
    assert wins(200, gain=0.1, deviation=0.05, correlation=0.0) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("wins", "shape"), [(held_out_wins, {}), (rewards_win, {}), (training_helps, {"arms": 3})])
def test_the_same_holds_for_runs_that_vary_by_two_points(wins, shape):
    assert wins(300, gain=0.0, spread=0.02, **shape) <= 0.05
    assert wins(50, gain=0.1, spread=0.02, seeds=5) >= 0.9


@pytest.mark.slow
def test_the_same_holds_for_routing_arms():
    assert a_router_wins(20, gain=0.0, correlation=0.95, spread=0.02) <= 0.05
    assert a_router_wins(10, gain=0.1) >= 0.8
