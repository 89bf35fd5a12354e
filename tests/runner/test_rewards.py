import json
import math
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcall.spec import UserError
from rollcall.spec.user_modules import check_reward
from rollcall_runner.rl.advantages import group_advantages
from rollcall_runner.rl.dataset import Problem
from rollcall_runner.rl.rewards import exact_reward, load_reward, math_reward, score

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"
PROBLEM = Problem("data.jsonl:7", [], "4")
# math-verify keeps its own time limit with SIGALRM, which pytest-timeout would use too.
pytestmark = pytest.mark.timeout(600, method="thread")


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("48 + 24 = 72, so she sold 72 clips.", "48/2 = <<48/2=24>>24 in May.\n#### 72", 1),
        ("She sold 24 clips.", "48/2 = <<48/2=24>>24 in May.\n#### 72", 0),
        ("It costs 1200 dollars.", "#### 1,200", 1),
        (r"So \boxed{0.5}.", r"\frac{1}{2}", 1),
        ("The answer is 7", 7, 1),
        ("The answer is 3", "-3", 0),
        ("", "4", 0),
    ],
)
def test_math(completion, answer, reward):
    assert math_reward(completion, answer) == reward


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the repository")
def test_math_reads_each_gsm8k_answer():
    for line in GSM8K.read_text().splitlines()[:200]:
        answer = json.loads(line)["answer"]
        number = int(answer.rpartition("####")[2].replace(",", ""))
        assert [math_reward(f"The answer is {number + error}.", answer) for error in (0, 1)] == [1, 0]


def test_exact():
    assert [exact_reward(text, 42) for text in (" 42\n", "42.", "")] == [1, 0, 0]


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
    assert [score(reward, text, PROBLEM) for text in ("4", "5")] == [1, 0]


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
        score(user_reward(source), "five", PROBLEM)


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
