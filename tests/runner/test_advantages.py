import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcall_runner.rl.advantages import group_advantages


@pytest.mark.parametrize("rewards", [[0.2] * 8, [0.0] * 4, [0.1 + 0.2, 0.3, 0.3]])
def test_ties_have_no_advantage(rewards):
    assert group_advantages(rewards) == [0] * len(rewards)


def test_advantages_are_standard_scores():
    expected = [1 / math.sqrt(8)] * 7 + [-7 / math.sqrt(8)]
    assert group_advantages([0.35] * 7 + [0]) == pytest.approx(expected, rel=1e-4)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=16))
def test_advantages_are_centred_and_bounded(rewards):
    advantages = group_advantages(rewards)
    assert sum(advantages) == pytest.approx(0, abs=1e-6)
    assert max(map(abs, advantages)) < math.sqrt(len(rewards))
