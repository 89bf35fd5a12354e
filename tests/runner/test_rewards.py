"""What a reward is given and may return, in Rollcall's form and in TRL's and verl's."""

import asyncio
import dataclasses
import datetime

import pytest
from tests.support.rewards import attempt, outcomes, scorer_for

from rollcall.fit.user_rewards import needs_answer
from rollcall.spec import UserError
from rollcall_runner.rl.step_log import reward_wait
from rollcall_runner.tasks.rewards.attempt import Peers, Score
from rollcall_runner.tasks.rewards.built_in import length_penalty
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.row_checks import row_check
from rollcall_runner.tasks.rewards.scoring import NoRewardApplies

FORMS = """
import datetime, functools
from operator import eq

def named(text, right, scale=1, *, prompt, messages, row, thinking, completion_ids, truncated, turns, step, limit):
    assert (prompt, messages, thinking) == ("<user>2+2?", [{"role": "user", "content": "2+2?"}], "hm")
    assert (row, completion_ids, truncated, step) == ({"day": datetime.date(2024, 1, 2)}, [7, 8], True, 1)
    assert turns == [{"role": "assistant", "content": text}] and right == "4"
    return {"score": limit * scale, "format": True, "said": "text", "unknown": float("nan")}

def unanswered(completion, *, row):
    return {"score": row.popitem()[1].year, "format": 0}

def hidden(function):
    return lambda *args, **kwargs: function(*args, **kwargs)

@hidden
def decorated(completion, answer, *, truncated):
    return truncated

class Judge:
    async def __call__(self, completion, answer, bonus):
        return bonus
judge = functools.partial(Judge(), bonus=3)

def trl(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **kwargs):
    assert prompts == ["2+2?"] * 3 and completion_ids == [[7, 8]] * 3 and trainer_state.global_step == 0
    assert kwargs == {"answer": ["4"] * 3, "limit": 5} and level == [2] * 3
    log_metric("group", len(completions)), log_extra("seen", completions)
    return [None if text == "skip" else len(text) for text in completions]

async def trl_chat(completions, **kwargs):
    return [None if each[0]["content"] == "skip" else 100 for each in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info["index"], extra_info["num_turns"]) == ("gsm8k", 9, 2)
    return {"score": 2 * (solution_str == ground_truth) - 1, "acc": solution_str == ground_truth, "pred": "4"}

def compute_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(one == other) for one, other in zip(solution_strs, ground_truths)]
"""


def as_group(scorer, attempts):
    async def every():
        peers = Peers(len(attempts))
        return await asyncio.gather(*(scorer.score(each, peers) for each in attempts), return_exceptions=True)

    return asyncio.run(every())


@pytest.mark.slow
def test_rewards_name_what_they_want_and_are_weighed(tmp_path):
    weights = {"own:named": 2, "own:unanswered": 0, "own:decorated": 10, "own:judge": 100, "own:eq": 7, "exact": 0.5}
    given = attempt("<think> hm </think>4", truncated=True, day=datetime.date(2024, 1, 2))
    with scorer_for(tmp_path, FORMS, rewards=weights, reward_args={"limit": 5}) as scorer:
        first, second = scorer.score_now([given, given])  # the first call's change to the row reaches no other
        assert scorer.using("exact").score_now([given]) == [Score(1, {})]
        own = dataclasses.replace(given, problem=dataclasses.replace(given.problem, reward="own:named"))
        assert scorer.score_now([own]) == [Score(5, {"format": 1})]
    parts = {"named": 5, "unanswered": 2024, "decorated": 1, "judge": 3, "eq": 0, "exact": 1}
    assert first == second == Score(320.5, parts | {"named.format": 1, "unanswered.format": 0})


@pytest.mark.slow
def test_trls_functions_get_a_prompts_samples_as_a_batch(tmp_path):
    with scorer_for(tmp_path, FORMS, rewards={"own:trl": 1, "own:trl_chat": 1}, reward_args={"limit": 5}) as scorer:
        one, skipped, three = as_group(scorer, [attempt(text, level=2) for text in ("a", "skip", "abc")])
    assert (one, three.value) == (Score(101, {"trl": 1, "trl_chat": 100, "group": 3}), 103)
    assert isinstance(skipped, NoRewardApplies)


@pytest.mark.slow
def test_verls_functions_read_verls_rows(tmp_path):
    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 9}}
    with scorer_for(tmp_path, FORMS, rewards={"own:compute_score": 1, "own:compute_batch": 10}) as scorer:
        right, wrong = as_group(scorer, [attempt(text, None, **row) for text in "45"])
    assert (right.value, right.parts["acc"], wrong.value, wrong.parts["acc"]) == (11, 1, -1, 0)


@pytest.mark.parametrize(
    ("source", "lacks"),
    [
        ("def f(completion, answer): return len(completion)", None),
        ("def f(completion, answer=None): return answer", None),
        ("def f(completion, *, row): return row", None),
        ("def f(completion, gold): return gold", "answer"),
        ("def f(completions, solutions, **kwargs): ...", "solutions`.*Did you mean `solution"),
        ("def f(completions, solution, **kwargs): ...", None),
        ("def f(data_source, solution_str, ground_truth): return ground_truth", "reward_model.ground_truth"),
        ("def f(data_source, solution_str, ground_truth): return data_source", "data_source"),
    ],
)
def test_a_row_needs_only_what_its_reward_reads(tmp_path, source, lacks):
    (tmp_path / "own.py").write_text(source)
    check, problem = row_check(["own:f", "length-penalty"], tmp_path), attempt("", None, solution="4").problem
    assert needs_answer(["own:f", "length-penalty"], tmp_path) == (lacks == "answer")
    if lacks:
        with pytest.raises(UserError, match=f"data.jsonl:7: the reward `own:f` needs `{lacks}"):
            check(problem)
    else:
        check(problem)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef reward(a, b)\n", r"own.py:2: the reward's file is not Python"),
        ("def rewards(a, b): ...\n", r"own.py: there is no function `reward` in it. Did you mean `rewards`"),
        pytest.param(
            "\nimport absent\ndef reward(a, b): ...\n",
            r"own.py:2: importing .* No module named 'absent'",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "import os\nos._exit(3)\nreward = 1\n", r"importing .* died \(exit status 3\)", marks=pytest.mark.slow
        ),
        pytest.param("\nreward = lambda a, b, c: 1\n", r"own.py:2: `reward` needs `c`", marks=pytest.mark.slow),
    ],
)
def test_a_reward_that_could_never_be_called_is_refused_at_the_start(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        scorer_for(tmp_path, source, reward="own:reward")


@pytest.mark.slow
def test_what_is_no_score_is_named(tmp_path):
    source = "def f(text, _):\n    return eval(text)\ndef batch(completions):\n    return [1, 2]\n"
    with scorer_for(tmp_path, source, reward="own:f") as scorer:
        returned = {
            "None": "None",
            "float('nan')": "nan",
            "{'format': 1}": "{'format': 1}",
            "'1'": "'1'",
            "9**999": "1",
        }
        for said, shown in zip(outcomes(scorer, *returned), returned.values(), strict=True):
            assert f"own.py:1: the reward returned {shown}" in said and "data.jsonl:7" in said
        (failure,) = scorer.score_now([attempt("int('five')")])
        assert "own.py:2: the reward raised ValueError" in str(failure) and "line 2, in f" in failure.traceback
        assert "each of the 1 completions" in outcomes(scorer.using("own:batch"), "")[0]


def test_the_length_penalty_is_dapos(tmp_path):
    assert [length_penalty(n, 20480) for n in (0, 16384, 18432, 20480, 30000)] == [0, 0, -0.5, -1, -1]
    settings = {"max_response_len": 10, "reward_args": {"overlong_buffer": 4}}
    with scorer_for(tmp_path, rewards={"exact": 1, "length-penalty": 2}, **settings) as scorer:
        assert scorer.score_now([attempt("4", ids=range(7))]) == [Score(0.5, {"exact": 1, "length-penalty": -0.25})]


def test_thinking():
    replies = Reply("a"), Reply("<think>a</think>b"), Reply("a</think>b", False, True), Reply("a", True, True)
    assert [reply.thinking for reply in replies] == ["", "a", "a", "a"]


def test_only_a_wait_that_matters_names_the_setting():
    waits = [reward_wait([{"perf/reward_s": one, "perf/step_s": whole}]) for one, whole in ((1, 1), (5, 99), (16, 17))]
    assert waits[:2] == [None, None] and "16.0 s of 17.0 s. Raise `reward-concurrency`" in waits[2]
