import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.jobs import rl_settings

from rollcall.spec import UserError
from rollcall_runner.rl.advantages import Comparison, give_advantages, group_advantages, is_tied
from rollcall_runner.training.sample import Sample

DAPO = {"rewards": {"math": 2, "length-penalty": 0.5}, "resample_tied": 3}


@pytest.mark.parametrize("rewards", [[0.2] * 8, [0.0] * 4, [0.1 + 0.2, 0.3, 0.3]])
def test_ties_have_no_advantage(rewards):
    assert group_advantages(rewards) == [0] * len(rewards)


def test_advantages_are_standard_scores():
    expected = [1 / math.sqrt(8)] * 7 + [-7 / math.sqrt(8)]
    assert group_advantages([0.35] * 7 + [0]) == pytest.approx(expected, rel=1e-4)


def advantages_of(rewards, **changes):
    group = [Sample([0], reward=reward) for reward in rewards]
    give_advantages(group, Comparison.of(rl_settings(**changes)))
    return [sample.advantage for sample in group]


def test_in_distillation_each_sample_that_did_not_fail_counts():
    assert advantages_of([0.0, None], algorithm="distill") == [1, 0]


def test_dr_grpo_only_centres_and_rloo_leaves_each_sample_out_of_its_baseline():
    assert advantages_of([1.0, 0.0, 0.0, 0.0], algorithm="dr-grpo") == [0.75, -0.25, -0.25, -0.25]
    assert advantages_of([4.0, 1.0, None, 0.0], algorithm="rloo") == pytest.approx([4 - 0.5, 1 - 2, 0, 0 - 2.5])


@pytest.mark.parametrize(
    ("changes", "right", "tied"),
    [
        ({}, (0, 0, 0), True),
        ({}, (1, 1, 1), True),
        ({}, (1, 0, 0), False),
        ({"resample_on": "math"}, (0, 0, 0), True),
        ({"resample_on": "math"}, (0, 1, 0), False),
        ({"resample_on": "score"}, (0, 0, 0), False),
        ({"resample_tied": 0}, (0, 0, 0), False),
    ],
)
def test_a_length_penalty_alone_does_not_keep_a_group_from_being_resampled(changes, right, tied):
    parts = [{"math": each, "length-penalty": cost} for each, cost in zip(right, (0, -0.3, -0.7), strict=True)]
    rewards = [2 * each["math"] + 0.5 * each["length-penalty"] for each in parts]
    group = [Sample([0], reward=reward, reward_parts=each) for reward, each in zip(rewards, parts, strict=True)]
    give_advantages(group, Comparison.of(rl_settings(**DAPO | changes)))
    assert is_tied(group) == tied
    assert tied or [sample.advantage for sample in group] == group_advantages(rewards)


def test_a_part_that_the_reward_does_not_return_stops_the_job():
    group = [Sample([0], reward=reward, reward_parts={"right": reward}) for reward in (0.0, 1.0)]
    with pytest.raises(UserError, match=r"has a part `rihgt`\. Did you mean `right`"):
        give_advantages(group, Comparison.of(rl_settings(resample_tied=1, resample_on="rihgt")))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=16))
def test_advantages_are_centred_and_bounded(rewards):
    advantages = group_advantages(rewards)
    assert sum(advantages) == pytest.approx(0, abs=1e-6)
    assert max(map(abs, advantages)) < math.sqrt(len(rewards))
