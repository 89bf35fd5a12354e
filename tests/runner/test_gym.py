"""A row that `rollcall gym` has stored scores as reasoning-gym's own entry does."""

import json
from types import SimpleNamespace

import pytest

from rollcall.api.gym import write_gym_data
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.gym import gym_entry, gym_reward

pytestmark = pytest.mark.slow


def rows_of(task, folder):
    pytest.importorskip("reasoning_gym")
    (file,) = write_gym_data(task, folder, {"train": 3}, {})
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    return [(row["answer"], gym_entry(SimpleNamespace(row=row))) for row in rows]


# Their entries hold tuples and fractions, or their scorers run the answer.
@pytest.mark.parametrize("task", ["rearc", "gsm_symbolic", "simple_integration", "n_queens", "string_insertion"])
def test_the_right_answer_gets_full_marks(task, tmp_path):
    for answer, entry in rows_of(task, tmp_path):
        assert gym_reward(Reply(f"<answer>{answer}</answer>", False), entry) == 1
        assert gym_reward(Reply(f"<think><answer>{answer}</answer></think>No idea.", False), entry) == 0


@pytest.mark.parametrize("task", ["puzzle24", "simple_integration", "n_queens", "spiral_matrix", "binary_matrix"])
def test_no_answer_is_run_as_code(task, tmp_path):
    _, entry = rows_of(task, tmp_path)[0]
    spelt = "+".join(f"chr({ord(letter)})" for letter in f"open('{tmp_path}/ran', 'w')")
    for code in (f"open('{tmp_path}/ran', 'w')", f"[eval({spelt})]"):
        assert gym_reward(Reply(f"<answer>{code}</answer>", False), entry) == 0
    assert not (tmp_path / "ran").exists()


def test_an_answer_that_breaks_the_scorer_gets_nothing(tmp_path):
    _, entry = rows_of("boxnet", tmp_path)[0]
    assert gym_reward(Reply("<answer>1</answer>", False), entry) == {"score": 0, "scorer_raised": 1}
