"""From prompts to scored samples, through the real client and a mock vLLM: turns, failures, and when things happen."""

import asyncio
import dataclasses
import functools
import gc
import itertools
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tests.support.jobs import rl_settings, small_job
from tests.support.mock_vllm import MockVllm, reply
from tests.support.models import tiny_chat, tiny_tokenizer
from tests.support.rewards import scorer_for, scorer_of
from tests.support.samples import as_in_a_checkpoint, copied, reference_logprobs, reference_model
from tests.support.trainers import team, trainer_for

from rollcall.spec import RunFolder, UserError
from rollcall.spec.settings import RlEnvironment
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.evaluation import Evaluation
from rollcall_runner.rl.producer import Producer
from rollcall_runner.rl.stream import SampleStream
from rollcall_runner.rl.workload import prepare_workload
from rollcall_runner.rollout.client import Client
from rollcall_runner.rollout.embedded import EmbeddedEngine
from rollcall_runner.rollout.engine import Sampling
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.environments import Environment, load_environment
from rollcall_runner.tasks.prompts import Prompt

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


def task_with(reward=lambda text, answer: len(text), sampling=SAMPLING, **changes):
    return dataclasses.replace(Task(tiny_chat(), sampling, scorer_of(reward), "stop"), **changes)


@contextmanager
def producer_for(engine):
    if isinstance(engine, MockVllm):
        connect = functools.partial(Client, engine.url, VllmDialect())
        engine = SimpleNamespace(drives=True, connect=connect, explaining_failures=nullcontext)
    with ExitStack() as cleanup:
        yield Producer(team(), engine, cleanup)


def first_batch(engine, task, count=1, per_step=1, **changes):
    """Its groups and their metrics."""
    with producer_for(engine) as producer:
        settings = rl_settings(data={"shuffle": False}, **changes)
        return SampleStream(producer, prompts(count), task, settings, {}).take(per_step)


def first_group(engine, **changes):
    return first_batch(engine, task_with(**changes))[0][0]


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
        sample = first_group(server, environment=environment(Again, max_turns=2))[0]
    between = ids("<user>more<eos><assistant>")
    assert sample.response_ids == [*spelled, 0, *between, *spelled, 0]
    assert [sample.response_ids[place] for place in sample.generated_positions] == [*spelled, 0] * 2
    assert sample.logprobs == logprobs * 2
    turns = [body["token_ids"] for session, body in server.asked if session == server.asked[0][0]]
    assert turns == [sample.prompt_ids, [*sample.prompt_ids, *spelled, 0, *between]]


@pytest.mark.parametrize(("wanted", "in_each_group"), [(1, 1), (4, 2), (32, 4), (None, 4)])
def test_only_some_of_each_group_bring_logprobs_and_the_gap_is_theirs(model_folder, wanted, in_each_group):
    def answer(body):
        return reply(ids("ab"), None if body["sampling_params"]["logprobs"] == 0 else [])

    with MockVllm(answer) as server:
        task = task_with(sampling=dataclasses.replace(SAMPLING, samples_per_prompt=4), logprob_samples=wanted)
        groups, _ = first_batch(server, task, 3, per_step=3)
    batch = [sample for group in groups for sample in group]
    expected = [[-1.0, -1.0]] * in_each_group + [[]] * (4 - in_each_group)
    assert [each.logprobs for each in batch] == expected * 3
    assert sum(body["sampling_params"]["logprobs"] == 0 for _, body in server.asked) == 3 * in_each_group

    trainer = trainer_for(model_folder)
    gap = (trainer.logprobs([each for each in batch if each.logprobs]) + 1).abs().mean()
    assert trainer.update(batch)["train/rollout_logprob_abs_diff"] == pytest.approx(float(gap), abs=1e-5)


def test_an_evaluation_asks_for_no_logprobs(model_folder, tmp_path):
    with MockVllm(lambda body: reply(ids("ab"), [])) as server, producer_for(server) as producer:
        spec = small_job(
            tmp_path, model_folder, eval={"data": {"path": "prompts.jsonl"}, "samples-per-prompt": 2, "max-prompts": 3}
        )
        work = prepare_workload(spec, team(), tmp_path, ExitStack())
        metrics = Evaluation(producer, work.held_out, spec.rl, RunFolder(tmp_path)).before(0)
    assert [body["sampling_params"]["logprobs"] for _, body in server.asked] == [None] * 6
    assert metrics["eval_initial/response_len_mean"] == 2


def test_a_reply_ends_where_its_turn_does_in_plain_text():
    chat = tiny_chat("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:")
    with MockVllm(lambda body: reply(ids("4\nuser: And 5?"))) as server:
        sample = first_group(server, chat=chat)[0]
    assert (sample.text, sample.response_ids, len(sample.logprobs)) == ("4", ids("4\nuser:"), 7)


def test_a_reply_that_is_cut_is_closed_and_both_sides_share_the_length():
    def ramble(body):
        return reply(ids("x" * body["sampling_params"]["max_tokens"]), finish_reason="length")

    with MockVllm(ramble) as server:
        short = dataclasses.replace(SAMPLING, max_response_len=16)
        sample = first_group(server, sampling=short, environment=environment(Again, max_turns=9, max_turn_len=5))[0]
    assert TOKENIZER.decode(sample.response_ids) == "xxxxx<eos><user>more<eos><assistant>xxx"
    assert sample.truncated


def test_only_the_models_own_tokens_have_a_gradient(model_folder):
    engine = EmbeddedEngine(model_folder, torch.device("cpu"), torch.float32, "0")
    batch = first_group(
        engine, reward=lambda text, _: sum(map(ord, text)), environment=environment(Again, max_turn_len=4)
    )
    assert all(each.advantage and each.generated_length < len(each.response_ids) for each in batch)
    trainer, model = trainer_for(model_folder), reference_model(model_folder)
    assert trainer.update(batch)["train/rollout_logprob_abs_diff"] < 1e-4
    terms = torch.cat([each.advantage * reference_logprobs(model, each) for each in batch])
    (-terms.mean()).backward()
    expected = as_in_a_checkpoint(model, lambda parameter: parameter.grad)
    torch.testing.assert_close(copied(trainer.gradients()), expected, atol=1e-4, rtol=1e-3)


def test_the_embedded_engine_samples_the_same_whichever_environment_answers_first(model_folder):
    def sampled(delays):
        class Slow(Again):
            def __init__(self, messages, answer):
                time.sleep(delays[answer])

        engine = EmbeddedEngine(model_folder, torch.device("cpu"), torch.float32, "0")
        groups, _ = first_batch(engine, task_with(environment=environment(Slow, max_turn_len=3)), count=2, per_step=2)
        return [sample.response_ids for group in groups for sample in group]

    assert sampled([0, 0.05]) == sampled([0.05, 0])


def test_the_embedded_engine_writes_no_bad_word(model_folder):
    engine = EmbeddedEngine(model_folder, torch.device("cpu"), torch.float32, "0")
    greedy = dataclasses.replace(SAMPLING, temperature=0, max_response_len=3)
    free = first_group(engine, sampling=greedy)[0].response_ids
    for length in (1, 3):
        banned = first_group(engine, sampling=dataclasses.replace(greedy, bad_words_token_ids=[free[:length]]))[0]
        assert (
            banned.response_ids[: length - 1] == free[: length - 1]
            and banned.response_ids[length - 1] != free[length - 1]
        )


def test_the_shipped_example_gives_hints_and_its_own_reward():
    options = {"class": "examples.higher_or_lower:HigherOrLower", "max-turns": 5, "timeout": 60, "concurrency": 1}
    with saying("7<eos>", "no<eos>", "0<eos>") as server:
        game, one = (
            load_environment(RlEnvironment(options), HERE.parents[1]),
            dataclasses.replace(SAMPLING, samples_per_prompt=1),
        )
        ((sample,),), metrics = first_batch(server, task_with(sampling=one, environment=game))
    assert [turn["content"] for turn in sample.turns] == ["7", "It is lower.", "no", "Reply with a number.", "0"]
    assert (sample.reward, metrics["rollout/turns_mean"]) == (1 / 3, 3)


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
        return {"reward": lambda text, _: act(text, len(text))}
    return {"environment": environment(Faulty, timeout=0.3)}


@pytest.mark.parametrize(
    ("part", "fault", "message"),
    [
        ("environment", hang, "took over 0.3 s"),
        ("environment", lambda: 1 / 0, "raised ZeroDivisionError"),
        ("environment", lambda: [1], r"returned \[1\]"),
        ("reward", lambda: None, "returned None"),
    ],
)
def test_a_failure_stops_the_job_or_is_counted_and_moves_no_advantage(part, fault, message):
    three, changes = dataclasses.replace(SAMPLING, samples_per_prompt=3), failing_with(fault, part)
    with saying("aaaaa", "bad", "aaaaaaa") as server:
        (group,), metrics = first_batch(server, task_with(sampling=three, on_failure="skip", **changes))
        assert part == "reward" or len(changes["environment"].make.closed) == 3
        with pytest.raises(UserError, match=f"the {part}.* {message}.* data.jsonl:1.*on-failure: skip"):
            first_group(server, sampling=three, **changes)
    advantages = {sample.text: sample.advantage for sample in group}
    assert advantages == pytest.approx({"aaaaa": -(0.5**0.5), "bad": 0, "aaaaaaa": 0.5**0.5}, abs=1e-5)
    assert (metrics[f"rollout/{part}_failures"], metrics["rollout/reward_mean"]) == (1, 6)


def test_a_rollout_of_only_failures_stops_the_job():
    with saying("a") as server, pytest.raises(UserError, match="all 2 samples of a rollout failed"):
        first_group(server, reward=lambda *_: None, on_failure="skip")


@pytest.mark.slow
def test_weighted_rewards_add_to_an_environments_own_and_their_parts_are_logged(tmp_path, caplog, monkeypatch):
    class Scoring:
        def __init__(self, messages, answer): ...
        def step(self, reply): ...
        def reward(self):
            return 10

    source = "import time\ndef f(completions):\n    time.sleep(0.1)\n    return [None] + [1] * (len(completions) - 1)"
    monkeypatch.setattr("rollcall_runner.rl.episodes._LONG_WAIT_S", 0)
    with saying("a") as server, scorer_for(tmp_path, source, rewards={"own:f": 2, "length-penalty": 0}) as scorer:
        groups, metrics = first_batch(server, task_with(scorer=scorer, environment=environment(Scoring)))
    assert {sample.reward for sample in groups[0]} == {None, 12}  # TRL's None stops no job
    assert [metrics[f"reward/{part}"] for part in ("environment", "f", "length-penalty")] == [10, 1, 0]
    assert "Raise `reward-concurrency`" in caplog.text


def test_a_job_that_is_cancelled_during_a_reward_logs_no_traceback(caplog):
    with saying("a") as server, pytest.raises(SystemExit, match="143"):
        first_group(server, reward=lambda *_: sys.exit(143))
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_a_sample_is_scored_while_another_is_still_generated():
    scored = threading.Event()

    async def answer(body):
        is_last = len(server.asked) == 2
        return reply(ids("late" if is_last and await asyncio.to_thread(scored.wait, 10) else "early"))

    with MockVllm(answer) as server:
        group = first_group(server, reward=lambda *_: scored.set() or 0)
    assert sorted(sample.text for sample in group) == ["early", "late"]


@pytest.mark.parametrize(("informative", "draws", "tied"), [({0, 1}, 1, 0), ({1, 2, 3}, 2, 0), (set(), 4, 2)])
def test_tied_groups_are_replaced_within_a_bounded_number_of_draws(informative, draws, tied):
    calls = itertools.count()
    turn = {n: itertools.cycle([0, 1]) for n in informative}

    def reward(text, answer):
        next(calls)
        return next(turn[answer]) if answer in turn else 1

    with saying("a") as server:
        groups, metrics = first_batch(server, task_with(reward), count=4, per_step=2, resample_tied=3)
    tied_at_first = len({0, 1} - informative)
    assert (next(calls), len(groups)) == (4 * draws, 2)
    assert (metrics["rollout/tied_groups"], metrics["rollout/replaced_groups"]) == (tied, tied_at_first - tied)
    assert metrics["rollout/reward_mean"] == 0.5 + tied_at_first / 4


def test_a_stream_that_goes_on_with_larger_batches_skips_and_repeats_no_prompt():
    state, seen = {}, []
    with saying("a") as server, producer_for(server) as producer:
        for count in (2, 6):
            stream = SampleStream(producer, prompts(8), task_with(), rl_settings(prompts_per_step=count), state)
            seen += [group[0].prompt_index for group in stream.take(count)[0]]
            state = stream.state()
    assert sorted(seen) == list(range(8))
