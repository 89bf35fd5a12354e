import math
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcall.fit.user_modules import check_reward
from rollcall.spec import UserError
from rollcall_runner.rl.advantages import group_advantages
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.scoring import load_reward, score

PROBLEM = Problem("data.jsonl:7", [], "4")


@pytest.fixture
def user_reward(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source):
        (tmp_path / "own.py").write_text(source)
        return load_reward("own:reward", tmp_path)

    yield load
    sys.modules.pop("own", None)


@pytest.mark.parametrize(
    "source",
    [
        "def reward(completion, answer, scale=1):\n    return completion == answer\n",
        "from operator import eq as reward\n",
        "import numpy\nreward = lambda completion, answer: numpy.bool_(completion == answer)\n",
    ],
)
def test_the_users_reward(user_reward, source):
    reward = user_reward(source)
    assert [score(reward, Reply(text), PROBLEM) for text in ("4", "5")] == [1, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef reward(a, b)\n", r"own.py:2: the reward's file is not Python"),
        ("def rewards(a, b): ...\n", r"own.py: there is no function `reward` in it. Did you mean `rewards`"),
        ("\ndef reward(completion): ...\n", r"own.py:2: write the reward as `def reward\(completion, answer\)`"),
        ("async def reward(a, b): ...\n", r"own.py:1: write the reward as"),
        ("\nimport absent\ndef reward(a, b): ...\n", r"own.py:2: importing .* No module named 'absent'"),
        ("def reward(a, b):\n    return int(a)\n", r"own.py:2: the reward raised ValueError.*data.jsonl:7.*'five'"),
        ("def reward(a, b):\n    pass\n", r"own.py:1: the reward returned None for the prompt at data.jsonl:7"),
        ("def reward(a, b):\n    return float('nan')\n", r"own.py:1: the reward returned nan"),
    ],
)
def test_a_bad_reward_is_named_with_its_line(user_reward, source, message):
    with pytest.raises(UserError, match=message):
        score(user_reward(source), Reply("five"), PROBLEM)


def test_a_reward_cannot_change_what_the_next_sample_is_judged_against(user_reward):
    reward = user_reward("def reward(completion, answer):\n    return completion == answer['tests'].pop()\n")
    problem = Problem("", [], {"tests": ["a", "b"]})
    assert [score(reward, Reply("b"), problem) for _ in range(3)] == [1, 1, 1]


def test_a_missing_module_is_named(tmp_path):
    with pytest.raises(UserError, match=r"there is no file .*rewards/own.py"):
        check_reward("rewards.own:reward", tmp_path)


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
