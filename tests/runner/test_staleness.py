"""Generation that runs ahead of training, through the real client and a mock vLLM that writes a token at a time."""

import asyncio
import dataclasses
import functools
import itertools
import json
import random
import statistics
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
from tests.runner.test_stream import SAMPLING, TOKENIZER, Again, environment, ids, prompts, task_with
from tests.support.jobs import rl_settings
from tests.support.mock_vllm import MockVllm, reply
from tests.support.models import tiny_chat
from tests.support.trainers import team, trainer_for

from rollcall.fit.limits import unsupported_training
from rollcall.spec import UserError
from rollcall_runner.rl.carrying import Carrying
from rollcall_runner.rl.occupancy import idle_share
from rollcall_runner.rl.pool import New, Pool, batches_in_hand, choose
from rollcall_runner.rl.producer import Producer
from rollcall_runner.rl.prompt_queue import PromptQueue
from rollcall_runner.rl.stream import SampleStream
from rollcall_runner.rl.transcripts import Transcripts
from rollcall_runner.rollout.client import Client, RequestFailed
from rollcall_runner.rollout.embedded import EmbeddedEngine
from rollcall_runner.rollout.engine import Completion, Request
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.runtime.errors import UpdateRefused
from rollcall_runner.training.probes import check_probes

LETTERS = ids("abcdefghijkl")  # what each version of the mock's weights writes
LONG = dataclasses.replace(SAMPLING, max_response_len=100)


class Engine(MockVllm):
    """A turn has 3 tokens. For a prompt in `slow` it has 20, and before that version a request gets only one."""

    drives, explaining_failures = True, nullcontext

    def __init__(self, slow, sleeps=False):
        super().__init__(self._write)
        self.slow, self.sleeps = slow, sleeps
        self.version = self.cuts = self.under_way = 0
        self.is_paused, self.written = False, 0  # the tokens, but for the probes'

    def connect(self):
        return Client(self.url, VllmDialect())

    def cut_replies(self):
        self.cuts, self.is_paused = self.cuts + 1, True

    def resume(self):
        self.is_paused = False

    async def _write(self, body):
        history, cuts, written = TOKENIZER.decode(body["token_ids"]), self.cuts, []
        slow_until = self.slow.get(int(history.removeprefix("<user>").partition("<")[0]), 0)
        left = (20 if slow_until else 3) - len(history.rpartition("<assistant>")[2])
        self.under_way += 1
        most = body["sampling_params"]["max_tokens"]
        is_slow = self.version < slow_until and most > 16  # a probe is not
        while self.cuts == cuts and len(written) < min(left, most):
            written += [] if self.is_paused or (is_slow and written) else [LETTERS[self.version]]
            await asyncio.sleep(0.002)
        self.under_way -= 1
        self.written += len(written) * (most > 16)
        ending = "stop" if len(written) == left else "length" if self.cuts == cuts else "abort"
        return reply(written, [-1.0 - LETTERS.index(token) for token in written], ending)


@contextmanager
def stream_of(engine, task, state=None, **changes):
    settings = rl_settings(**{"data": {"shuffle": False}, "importance_cap": 2, "steps": 8} | changes)
    with ExitStack() as cleanup:
        yield SampleStream(Producer(team(), engine, cleanup), prompts(32), task, settings, state or {})


def steps_of(engine, stream, count=8):
    """Yields each step's groups and metrics, as the loop takes them."""
    for _ in range(count):
        engine.version = stream.state()["batches_taken"]
        groups, metrics = stream.take(2)
        assert not (engine.sleeps and engine.under_way)
        stream.settle()
        assert not engine.under_way and not engine.is_paused
        yield groups, metrics


def indices(groups):
    return [group[0].prompt_index for group in groups]


@pytest.mark.slow
@pytest.mark.parametrize(("lead", "turns", "sleeps"), [(1, 1, False), (2, 2, True), (4, 1, False)])
def test_long_replies_are_overtaken_and_carried_but_never_later_than_the_bound(lead, turns, sleeps):
    slow = {0: lead}
    talk = environment(Again, max_turns=turns) if turns > 1 else None
    task = task_with(sampling=LONG, environment=talk)
    with Engine(slow, sleeps) as engine, stream_of(engine, task, max_staleness=lead) as stream:
        steps = list(steps_of(engine, stream))
    assert sorted(index for groups, _ in steps for index in indices(groups)) == list(range(16))
    assert 0 in indices(steps[lead][0]) and steps[lead][1]["rollout/staleness"] == lead
    for step, (groups, _) in enumerate(steps):
        for sample in itertools.chain(*groups):
            versions = [span.version for span in sample.generated for _ in range(span.start, span.stop)]
            assert step - lead <= min(versions) and max(versions) <= step
            assert [sample.response_ids[at] for at in sample.generated_positions] == [LETTERS[v] for v in versions]
            assert sample.logprobs == [-1.0 - version for version in versions] and not sample.truncated
            assert sample.generated_length == turns * (3 if sample.prompt_index else 20) == turns * len(sample.text)
            assert sample.prompt_index or len(set(versions)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("later", [{"max_staleness": 4}, {"overlap": True}, {}])
def test_a_resume_neither_loses_nor_repeats_a_prompt(later):
    with Engine({1: 4}) as engine:
        with stream_of(engine, task_with(sampling=LONG), max_staleness=4) as stream:
            seen = [index for groups, _ in steps_of(engine, stream, 2) for index in indices(groups)]
            state = json.loads(json.dumps(stream.state()))
        assert 1 in state["prompts_owed"]
        engine.slow = {}
        with stream_of(engine, task_with(), state, **later) as stream:
            seen += [index for groups, _ in steps_of(engine, stream, 6) for index in indices(groups)]
    assert sorted(seen) == list(range(16)) and stream.state() == {"batches_taken": 8, "prompts_taken": 16}


@pytest.mark.parametrize("seed", range(40))
def test_whatever_order_groups_end_in_each_is_taken_once_and_in_time(seed):
    chance = random.Random(seed)
    lead, count, steps = chance.randint(1, 8), chance.randint(1, 5), chance.randint(1, 20)
    queue, pool, taken = PromptQueue({}, 0), [], []
    for step in range(steps):
        room = min(batches_in_hand(lead), steps - step) * count - len(pool)
        pool += [[position, step + lead, False] for position in queue.begin(room)]
        while not (chosen := choose([each[1] for each in pool], [each[2] for each in pool], step, count)):
            unfinished = [each for each in pool if not each[2]]
            (unfinished[-1] if seed % 2 else chance.choice(unfinished))[2] = True
        batch = [pool.pop(index) for index in reversed(chosen)]
        assert len(batch) == count and all(step <= due and is_whole for _, due, is_whole in batch)
        queue.finish(positions := [each[0] for each in batch])
        taken += positions
        resumed = PromptQueue(queue.state(), 0).begin(steps * count - len(taken))
        assert sorted(taken + resumed) == list(range(steps * count))
    assert not pool


def ages_with(ticks_by_step, lead=4, count=8):
    """Gives each step's mean age and its wait, in turns of the event loop. A probe takes 40, and training none."""
    now = [0]

    class Ticking:
        retries, begin_sessions = 0, lambda *_: None

        async def generate(self, request):
            end = now[0] + (40 if "probe" in request.session else ticks_by_step[request.version])
            while now[0] < end:
                await asyncio.sleep(0)
            return Completion([0], [-1.0], truncated=False)

    async def tick():
        while True:
            now[0] += 1
            await asyncio.sleep(0)

    class Instant:
        async def score(self, *_):
            return 0.0, {}

    async def run():
        engine, task, queue = Ticking(), dataclasses.replace(task_with(), scorer=Instant()), PromptQueue({}, 0)
        carrying = Carrying(engine, task.chat.length_of_turn, None, Transcripts({}), False)
        pool, prompt, ages, waits = Pool(engine, carrying, task, None, 0), prompts(1)[0], [], []
        clock = asyncio.create_task(tick())
        for step in range(len(ticks_by_step)):
            positions = queue.begin(count * (1 if step else batches_in_hand(lead)))
            new = [New(at, prompt, lambda begun: begun + lead) for at in positions]
            began, taken = now[0], await pool.take(step, count, new, 1)
            queue.finish(taken.positions)
            ages.append(statistics.fmean(step - each.generated[0].version for each in taken.draws[0].samples))
            waits.append(now[0] - began)
        clock.cancel()
        return ages, waits

    return asyncio.run(run())


@pytest.mark.parametrize(("lead", "oldest"), [(1, 1), (4, 2), (8, 4)])
def test_samples_grow_only_as_old_as_it_takes_for_no_step_to_wait(lead, oldest):
    ages, waits = ages_with([5] * 24 + [2000] * 24 + [5] * 24, lead)
    assert ages[20:24] == ages[-4:] == [1] * 4 and max(waits[:24] + waits[-4:]) < 100
    assert ages[44:48] == [oldest] * 4
    assert statistics.fmean(waits[33:48]) < 1.2 * 2000 / (1 + oldest)


@pytest.mark.slow
def test_a_tied_group_gives_its_place_to_a_spare_within_a_bounded_number_of_draws():
    turns = {index: itertools.cycle([0, index > 3]) for index in range(32)}
    task = task_with(lambda text, answer: int(next(turns[answer])))
    with Engine({}) as engine, stream_of(engine, task, max_staleness=2, resample_tied=5, steps=2) as stream:
        for groups, metrics in steps_of(engine, stream, 2):
            assert min(indices(groups)) > 3
            assert (metrics["rollout/reward_mean"], metrics["rollout/replaced_groups"]) == (0, 2)
    task = task_with(lambda *_: 1)
    with Engine({}) as engine, stream_of(engine, task, max_staleness=2, resample_tied=2, steps=1) as stream:
        assert next(steps_of(engine, stream))[1]["rollout/tied_groups"] == 2
    assert sum("probe" not in session for session, _ in engine.asked) == 2 * 2 * 3


@pytest.mark.slow
def test_a_reward_that_fails_in_a_group_of_a_later_step_stops_the_job(caplog):
    task = task_with(lambda text, answer: None if answer == 3 else 0, LONG)
    with Engine(dict.fromkeys((0, 1, 2), 9)) as engine, stream_of(engine, task, max_staleness=1) as stream:  # noqa: SIM117
        with pytest.raises(UserError, match=r"returned None.* data\.jsonl:4"):
            stream.take(2)
    assert not [record for record in caplog.records if record.name == "asyncio"]


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"max_staleness": 2}, ["max-staleness"]),
        ({"max_staleness": 2, "importance_cap": 2}, []),
        ({"overlap": True, "importance_cap": 2}, ["overlap"]),
        ({"overlap": True, "importance_cap": 2, "rollout_gpus": 1, "cpu_ranks": 2}, []),
    ],
)
def test_stale_samples_need_a_correction_before_the_queue(changes, refused):
    assert [each.setting for each in unsupported_training("vllm", "bf16", 0, 1, rl_settings(**changes))] == refused


def carried(pieces, chat=None, **sampling):
    """Gives the reply of an engine that is cut after each of `pieces`, and the histories that it was asked with."""
    asked, script = [], iter(pieces)

    class Scripted:
        async def generate(self, request):
            asked.append(TOKENIZER.decode(request.prompt_ids))
            piece = ids(next(script))
            return Completion(piece, [-1.0] * len(piece), truncated=piece[-1:] != [0])

    carrying = Carrying(Scripted(), (chat or tiny_chat()).length_of_turn, None, Transcripts({}), False)
    carrying.release(0)
    done = asyncio.run(carrying.generate(Request(ids(">"), dataclasses.replace(SAMPLING, **sampling), 0, "")))
    assert len(done.ids) == len(done.logprobs)
    return TOKENIZER.decode(done.ids), asked


def test_a_cut_hides_no_stop_string_bad_word_or_length_limit():
    plain = tiny_chat("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:")
    assert carried(["4\nus", "", "er: so"], plain) == ("4\nuser: so", [">", ">4\nus", ">4\nus"])
    assert carried(["so ba", "g<eos>"], bad_words_token_ids=[ids("bad")]) == ("so g<eos>", [">", ">so "])
    assert carried(["ab", "cd"], max_response_len=4) == ("abcd", [">", ">ab"])
    with pytest.raises(RequestFailed, match="before its first token"):
        carried(itertools.repeat(""))


@pytest.mark.slow
def test_probes_catch_a_withheld_sync_though_every_sample_is_stale(model_folder):
    engine = EmbeddedEngine(model_folder, torch.device("cpu"), torch.float32, "0")
    task = task_with(lambda text, _: sum(map(ord, text)), dataclasses.replace(SAMPLING, max_response_len=8))
    trainer, sync = trainer_for(model_folder, lr=5e-2, importance_cap=2), True
    with stream_of(engine, task, max_staleness=1) as stream:
        for step in range(3):
            groups, metrics = stream.take(2)
            assert metrics["rollout/staleness"] == min(step, 1)
            check = functools.partial(check_probes, trainer, stream.probes)
            if not sync:
                with pytest.raises(UpdateRefused, match="new weights no longer reach the engine"):
                    check()
                break
            assert check()["train/probe_logprob_abs_diff"] < 1e-4
            trainer.update(list(itertools.chain(*groups)))
            stream.settle()
            if sync := step == 0:
                engine.load_weights(trainer.weights())
    assert step == 2


@pytest.mark.slow
def test_the_idle_share_counts_the_wait_for_a_long_reply(monkeypatch):
    now = [0.0]  # the clock moves only when a reply ends, so that the machine's speed does not matter
    monkeypatch.setattr("rollcall_runner.rl.occupancy.time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    class Timed:
        retries, begin_sessions, end_session = 0, lambda *_: None, lambda *_: None

        async def generate(self, request):
            is_long = request.session.endswith("3")
            for _ in range(10 if is_long else 1):
                await asyncio.sleep(0)
            now[0] = 10.0 if is_long else 2.0
            return Completion([0], [-1.0], truncated=False)

    engine = Engine({})
    engine.connect = lambda: nullcontext(Timed())
    with stream_of(engine, task_with()) as stream:
        stream.take(2)
        # All four run for 2 s, and one for 8 s more. Training takes 2 s.
        assert stream.usage(12, 10) == {"perf/idle_share": pytest.approx(8 * 0.75 / 12)}
    assert idle_share(step_s=10, waiting_s=4, full_s=9, rollout_share=0.75) == pytest.approx((4 + 3 * 1) / 40)
