"""Held-out prompts are held out and whole, and no training prompt is lost unseen."""

import pytest
from tests.support.jobs import rl_settings
from tests.support.models import tiny_chat

from rollcall.spec import UserError
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.prompt_sets import check_held_out, check_problems, prompt_sets

pytestmark = pytest.mark.slow
LONG = "x" * 70


def rows(file, *texts, answer="1"):
    return [Problem(f"{file}:{n}", [{"role": "user", "content": t}], answer, [answer]) for n, t in enumerate(texts, 1)]


def prepared(*sets, project=None, **changes):
    settings = rl_settings(**changes)
    check_problems(list(sets), settings, project)
    check_held_out(list(sets), settings)
    return prompt_sets(list(sets), tiny_chat(), settings)


def test_one_long_prompt_in_a_hundred_is_dropped_and_counted():
    sets = prepared(rows("a", LONG, *["b"] * 99))
    assert (sets.dropped, [prompt.index for prompt in sets.training]) == (1, list(range(1, 100)))


def test_more_are_dropped_only_on_request_and_the_advice_works():
    training = rows("a", *["b"] * 98, LONG)
    with pytest.raises(UserError, match=r"1 of 99 training prompts .* a:99, has 73 tokens. Set `max-prompt-len: 73`"):
        prepared(training)
    assert prepared(training, max_prompt_len=73).dropped == 0
    assert prepared(training, data={"long-prompts": "drop"}).dropped == 1
    with pytest.raises(UserError, match="nothing is left"):
        prepared(training[-1:], data={"long-prompts": "drop"})


def test_no_held_out_prompt_is_ever_dropped():
    sets = rows("a", "a"), rows("b", *["b"] * 200, LONG)
    with pytest.raises(UserError, match=r"1 of 201 held-out prompts are longer .* b:201"):
        prepared(*sets, data={"long-prompts": "drop"})
    assert len(prepared(*sets, eval={"max-prompts": 200}).held_out) == 200


def test_a_held_out_problem_that_is_trained_on_is_refused_dropped_or_counted():
    sets = rows("a", "p", "q", "q"), rows("b", "r", "q\n") + rows("c", "p", answer="2")
    with pytest.raises(UserError, match="1 of 3 held-out problems are trained on too; the first, b:2, is a:2"):
        prepared(*sets)
    dropped, allowed = (prepared(*sets, eval={"trained-problems": way}) for way in ("drop", "allow"))
    assert (len(dropped.training), len(dropped.held_out), dropped.trained_problems) == (1, 3, 0)
    assert (len(allowed.training), len(allowed.held_out), allowed.trained_problems) == (3, 3, 1)


def test_answers_are_read_by_the_reward_that_will_judge_them(tmp_path):
    unreadable = [Problem("a:1", [{"role": "user", "content": "?"}], {"key": 1})]
    (tmp_path / "game.py").write_text("class Scores:\n def reward(self): ...\nclass Silent:\n def step(self, r): ...\n")
    prepared(unreadable, rows("b", "b"), eval={"reward": "math"})
    prepared(unreadable, project=tmp_path, reward="math", environment={"class": "game:Scores"})
    with pytest.raises(UserError, match="a:1: the answer is no text"):
        prepared(rows("b", "b"), unreadable, eval={"reward": "math"})
    with pytest.raises(UserError, match="a:1: the answer is no text"):
        prepared(unreadable, project=tmp_path, reward="math", environment={"class": "game:Silent"})
