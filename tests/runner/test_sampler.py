"""From prompts to trajectories, through the real client and a mock vLLM: turns, failures, and when things happen."""

import asyncio
import dataclasses
import gc
import itertools
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tests.support.mock_vllm import MockVllm, reply
from tests.support.models import tiny_chat, tiny_tokenizer
from tests.support.trainers import team, trainer_for
from tests.support.trajectories import as_in_a_checkpoint, copied, reference_logprobs, reference_model

from rollcall.spec import UserError
from rollcall_runner.rl.dataset import Problem
from rollcall_runner.rl.environments import Environment, load_environment
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.evaluation import Evaluation
from rollcall_runner.rl.prompts import Prompt, PromptOrder
from rollcall_runner.rl.rollouts import Rollouts
from rollcall_runner.rl.sampler import Sampler
from rollcall_runner.rollout.client import Client
from rollcall_runner.rollout.embedded import EmbeddedEngine
from rollcall_runner.rollout.engine import Sampling
from rollcall_runner.rollout.vllm_dialect import VllmDialect

pytestmark = pytest.mark.slow
TOKENIZER = tiny_tokenizer()
HERE = Path(__file__).parent
SAMPLING = Sampling(2, 60, 1.0, 1.0, 0, [0])


def ids(text):
    return TOKENIZER.encode(text)


def prompts(count=1):
    problems = [Problem(f"data.jsonl:{n + 1}", [{"role": "user", "content": str(n)}], n) for n in range(count)]
    return [Prompt(n, ids(f"<user>{n}<eos><assistant>"), problem) for n, problem in enumerate(problems)]


def environment(make, **changes):
    return dataclasses.replace(Environment(make, HERE, 3, None, 60, 8), **changes)


def sampler_for(engine, reward=lambda text, answer: len(text), **changes):
    if isinstance(engine, MockVllm):
        engine = SimpleNamespace(drives=True, connect=lambda *_, url=engine.url: Client(url, VllmDialect()))
    return Sampler(team(), engine, dataclasses.replace(Task(tiny_chat(), reward, 60, "stop"), **changes), True)


def first_rollout(sampler, sampling=SAMPLING, count=1, per_step=1, resample_tied=0):
    return Rollouts(sampler, PromptOrder(prompts(count), per_step, 0, False), sampling, 9, resample_tied, False).take(0)


def saying(*texts):
    script = itertools.cycle(texts)
    return MockVllm(lambda body: reply(ids(next(script))))


class Again:
    def __init__(self, messages, answer):
        pass

    def step(self, reply):
        return "more"


def test_ids_whose_text_encodes_otherwise_are_kept_in_the_history_and_trained_on():
    spelled = [token for letter in "<user>" for token in ids(letter)]
    assert len(ids(TOKENIZER.decode(spelled))) == 1
    logprobs = [-0.5, -1.0, -1.5, -2.0, -2.5, -3.0, -3.5]
    with MockVllm(lambda body: reply([*spelled, 0], logprobs)) as server:
        sample = first_rollout(sampler_for(server, environment=environment(Again, max_turns=2))).groups[0][0]
    between = ids("<user>more<eos><assistant>")
    assert sample.trajectory.response_ids == [*spelled, 0, *between, *spelled, 0]
    assert [sample.ids[place] for place in sample.trajectory.trained] == [*spelled, 0] * 2
    assert sample.trajectory.rollout_logprobs == logprobs * 2
    turns = [body["token_ids"] for session, body in server.asked if session == server.asked[0][0]]
    assert turns == [sample.prompt.ids, [*sample.prompt.ids, *spelled, 0, *between]]


@pytest.mark.parametrize(("wanted", "in_each_group"), [(1, 1), (4, 2), (32, 4), (None, 4)])
def test_only_some_of_each_group_bring_logprobs_and_the_gap_is_theirs(model_folder, wanted, in_each_group):
    def answer(body):
        return reply(ids("ab"), None if body["sampling_params"]["logprobs"] == 0 else [])

    with MockVllm(answer) as server:
        sampler = dataclasses.replace(sampler_for(server), logprob_samples=wanted)
        groups = first_rollout(sampler, dataclasses.replace(SAMPLING, samples_per_prompt=4), 3, per_step=3).groups
    batch = [sample.trajectory for group in groups for sample in group]
    expected = [[-1.0, -1.0]] * in_each_group + [[]] * (4 - in_each_group)
    assert [each.rollout_logprobs for each in batch] == expected * 3
    assert sum(body["sampling_params"]["logprobs"] == 0 for _, body in server.asked) == 3 * in_each_group

    trainer = trainer_for(model_folder)
    gap = (trainer.logprobs([each for each in batch if each.rollout_logprobs]) + 1).abs().mean()
    assert trainer.update(batch)["train/rollout_logprob_abs_diff"] == pytest.approx(float(gap), abs=1e-5)


def test_an_evaluation_asks_for_no_logprobs(tmp_path):
    with MockVllm(lambda body: reply(ids("ab"), [])) as server:
        metrics = Evaluation(prompts(3), sampler_for(server), SAMPLING, 0, True, 1, tmp_path).before(0)
    assert [body["sampling_params"]["logprobs"] for _, body in server.asked] == [None] * 6
    assert metrics["eval_initial/response_len_mean"] == 2


def test_a_reply_ends_where_its_turn_does_in_plain_text():
    chat = tiny_chat("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:")
    with MockVllm(lambda body: reply(ids("4\nuser: And 5?"))) as server:
        sample = first_rollout(sampler_for(server, chat=chat)).groups[0][0]
    assert (sample.text, sample.ids, len(sample.logprobs)) == ("4", ids("4\nuser:"), 7)


def test_a_reply_that_is_cut_is_closed_and_both_sides_share_the_length():
    def ramble(body):
        return reply(ids("x" * body["sampling_params"]["max_tokens"]), finish_reason="length")

    with MockVllm(ramble) as server:
        sampler = sampler_for(server, environment=environment(Again, max_turns=9, max_turn_len=5))
        sample = first_rollout(sampler, dataclasses.replace(SAMPLING, max_response_len=16)).groups[0][0]
    assert TOKENIZER.decode(sample.ids) == "xxxxx<eos><user>more<eos><assistant>xxx"
    assert sample.truncated


def test_only_the_models_own_tokens_have_a_gradient(model_folder):
    engine = EmbeddedEngine(model_folder, torch.device("cpu"), torch.float32, "0")
    sampler = sampler_for(engine, lambda text, _: sum(map(ord, text)), environment=environment(Again, max_turn_len=4))
    batch = [sample.trajectory for sample in first_rollout(sampler).groups[0]]
    assert all(each.advantage and len(each.trained) < len(each.response_ids) for each in batch)
    trainer, model = trainer_for(model_folder), reference_model(model_folder)
    assert trainer.update(batch)["train/rollout_logprob_abs_diff"] < 1e-4
    terms = torch.cat([each.advantage * reference_logprobs(model, each)[each.own] for each in batch])
    (-terms.mean()).backward()
    expected = as_in_a_checkpoint(model, lambda parameter: parameter.grad)
    torch.testing.assert_close(copied(trainer.gradients()), expected, atol=1e-4, rtol=1e-3)


def test_the_embedded_engine_samples_the_same_whichever_environment_answers_first(model_folder):
    def sampled(delays):
        class Slow(Again):
            def __init__(self, messages, answer):
                time.sleep(delays[answer])

        engine = EmbeddedEngine(model_folder, torch.device("cpu"), torch.float32, "0")
        sampler = sampler_for(engine, environment=environment(Slow, max_turn_len=3))
        return [sample.ids for sample in first_rollout(sampler, count=2, per_step=2).draws[0].samples]

    assert sampled([0, 0.05]) == sampled([0.05, 0])


def test_the_embedded_engine_writes_no_bad_word(model_folder):
    sampler = sampler_for(EmbeddedEngine(model_folder, torch.device("cpu"), torch.float32, "0"))
    greedy = dataclasses.replace(SAMPLING, temperature=0, max_response_len=3)
    free = first_rollout(sampler, greedy).groups[0][0].ids
    for length in (1, 3):
        banned = first_rollout(sampler, dataclasses.replace(greedy, bad_words_token_ids=[free[:length]])).groups[0][0]
        assert banned.ids[: length - 1] == free[: length - 1] and banned.ids[length - 1] != free[length - 1]


def test_the_shipped_example_gives_hints_and_its_own_reward():
    options = {"class": "examples.higher_or_lower:HigherOrLower", "max-turns": 5, "timeout": 60, "concurrency": 1}
    with saying("7<eos>", "no<eos>", "0<eos>") as server:
        sampler = sampler_for(server, environment=load_environment(options, HERE.parents[1]))
        rollout = first_rollout(sampler, dataclasses.replace(SAMPLING, samples_per_prompt=1))
    ((sample,),) = rollout.groups
    assert [turn["content"] for turn in sample.turns] == ["7", "It is lower.", "no", "Reply with a number.", "0"]
    assert (sample.reward, rollout.metrics()["rollout/turns_mean"]) == (1 / 3, 3)


def hang(*_):
    try:
        threading.Event().wait(30)
    except Exception:
        return 0


def failing_with(fault, part):
    """Where the model says `bad`."""

    def act(text, otherwise):
        return fault() if text == "bad" else otherwise

    class Faulty(Again):
        def step(self, reply):
            return act(reply, None)

        def close(self):
            Faulty.closed.append(self)

    Faulty.closed = []
    if part == "reward":
        return {"reward": lambda text, _: act(text, len(text)), "reward_timeout": 0.3}
    return {"environment": environment(Faulty, timeout=0.3)}


@pytest.mark.parametrize("part", ["reward", "environment"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(hang, "took over 0.3 s"), (lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: [1], r"returned \[1\]")],
)
def test_a_failure_stops_the_job_or_is_counted_and_moves_no_advantage(part, fault, message):
    three, changes = dataclasses.replace(SAMPLING, samples_per_prompt=3), failing_with(fault, part)
    with saying("aaaaa", "bad", "aaaaaaa") as server:
        rollout = first_rollout(sampler_for(server, on_failure="skip", **changes), three)
        assert part == "reward" or len(changes["environment"].make.closed) == 3
        with pytest.raises(UserError, match=f"the {part}.* {message}.* data.jsonl:1.*on-failure: skip"):
            first_rollout(sampler_for(server, **changes), three)
    advantages = {sample.text: sample.advantage for sample in rollout.groups[0]}
    assert advantages == pytest.approx({"aaaaa": -(0.5**0.5), "bad": 0, "aaaaaaa": 0.5**0.5}, abs=1e-5)
    assert (rollout.metrics()[f"rollout/{part}_failures"], rollout.metrics()["rollout/reward_mean"]) == (1, 6)


def test_no_reward_is_called_after_one_has_stopped_the_job_and_a_rollout_of_only_failures_stops_it():
    calls = []
    with saying("a") as server:
        sampler = sampler_for(server, lambda *_: calls.append(1))
        with pytest.raises(UserError, match="returned None"):
            first_rollout(sampler, count=4, per_step=4)
        assert calls == [1]
        with pytest.raises(UserError, match="all 2 samples of a rollout failed"):
            first_rollout(sampler_for(server, lambda *_: None, on_failure="skip"))


def test_a_job_that_is_cancelled_during_a_reward_logs_no_traceback(caplog):
    with saying("a") as server, pytest.raises(SystemExit, match="143"):
        first_rollout(sampler_for(server, lambda *_: sys.exit(143)))
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_a_sample_is_scored_while_another_is_still_generated():
    scored = threading.Event()

    async def answer(body):
        is_last = len(server.asked) == 2
        return reply(ids("late" if is_last and await asyncio.to_thread(scored.wait, 10) else "early"))

    with MockVllm(answer) as server:
        rollout = first_rollout(sampler_for(server, lambda *_: scored.set() or 0))
    assert sorted(sample.text for sample in rollout.groups[0]) == ["early", "late"]


@pytest.mark.parametrize(("informative", "draws", "tied"), [({0, 1}, 1, 0), ({1, 2, 3}, 2, 0), (set(), 4, 2)])
def test_tied_groups_are_replaced_within_a_bounded_number_of_draws(informative, draws, tied):
    calls = itertools.count()
    turn = {n: itertools.cycle([0, 1]) for n in informative}

    def reward(text, answer):
        next(calls)
        return next(turn[answer]) if answer in turn else 1

    with saying("a") as server:
        rollout = first_rollout(sampler_for(server, reward), count=4, per_step=2, resample_tied=3)
    metrics, tied_at_first = rollout.metrics(), len({0, 1} - informative)
    assert (next(calls), len(rollout.groups)) == (4 * draws, 2)
    assert (metrics["rollout/tied_groups"], metrics["rollout/replaced_groups"]) == (tied, tied_at_first - tied)
    assert metrics["rollout/reward_mean"] == 0.5 + tied_at_first / 4


def test_a_resume_skips_none_of_the_prompts_that_were_generated_ahead():
    def run(steps):
        rollouts = Rollouts(sampler_for(server), PromptOrder(prompts(8), 2, 0, True), SAMPLING, 8, 0, overlap=True)
        for step in steps:
            rollout = rollouts.take(step)
            rollouts.prepare_next(step)
            yield [group[0].prompt.index for group in rollout.groups]

    with saying("a") as server:
        unbroken = list(run(range(8)))
        salts = [body["cache_salt"] for _, body in server.asked]
        assert salts == [f"weights-{max(step - 1, 0)}" for step in range(8) for _ in range(4)]
        assert [*run(range(4)), *run(range(4, 8))] == unbroken
