"""With `max-staleness`, a resumed job goes on with its replies. Those left over are the long ones."""

import asyncio
import dataclasses
import itertools
from unittest.mock import Mock

import pytest
import torch
from tests.runner.test_staleness import LETTERS, LONG, Engine, indices, steps_of, stream_of
from tests.runner.test_stream import SAMPLING, TOKENIZER, Again, environment, ids, task_with
from tests.support.trainers import team, trainer_for

from rollcall_runner.rl.carrying import Carrying
from rollcall_runner.rl.progress import Progress
from rollcall_runner.rl.transcripts import KEY, Transcripts, as_files, name_of, read_transcripts
from rollcall_runner.rollout.engine import Completion, Request
from rollcall_runner.training.checkpoint_files import newest_whole
from rollcall_runner.training.checkpoints import Checkpoints


def preempted_at_every_step(engine, task, folder, leads):
    """Returns each step's groups. The state goes through its file each time."""
    state, steps = {}, []
    for number, lead in enumerate(leads):
        with stream_of(engine, task, state, max_staleness=lead, steps=len(leads)) as stream:
            steps += [groups for groups, _ in steps_of(engine, stream, 1)]
            state = stream.state()
        (checkpoint := folder / str(number)).mkdir()
        for name, content in as_files([state.pop(KEY, {})]).items():
            (checkpoint / name).write_bytes(content)
        state |= read_transcripts(checkpoint)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("turns", [1, 2])
def test_no_reply_is_drawn_twice_and_a_long_one_keeps_its_deadline(tmp_path, turns):
    task = task_with(sampling=LONG, environment=environment(Again, max_turns=turns) if turns > 1 else None)
    with Engine({0: 3}) as engine:
        steps = preempted_at_every_step(engine, task, tmp_path, [3] * 6)
    assert sorted(index for groups in steps for index in indices(groups)) == list(range(12))
    (long,) = (group for group in steps[3] if group[0].prompt_index == 0)
    assert all(sample.generated[0].version < 3 for sample in long)
    samples = [(step, sample) for step, groups in enumerate(steps) for sample in itertools.chain(*groups)]
    for step, sample in samples:
        versions = [span.version for span in sample.generated for _ in range(span.start, span.stop)]
        assert step - 3 <= min(versions) and sample.logprobs == [-1.0 - version for version in versions]
        assert [sample.response_ids[at] for at in sample.generated_positions] == [LETTERS[v] for v in versions]
    assert sum(sample.generated_length for _, sample in samples) == engine.written == turns * (2 * 20 + 22 * 3)


@pytest.mark.slow
@pytest.mark.parametrize("preempted_after", [8, 10])
def test_a_long_reply_that_began_late_has_the_whole_bound(monkeypatch, preempted_after):
    monkeypatch.setattr("rollcall_runner.rl.pool.held_back", lambda _, __, count, in_hand: max(in_hand - 2 * count, 0))
    task, settings = task_with(sampling=LONG), {"max_staleness": 4, "steps": 12}
    with Engine({14: 10}) as engine:  # The prompt is in hand from step 5, and begins at step 6.
        with stream_of(engine, task, **settings) as stream:
            steps = list(steps_of(engine, stream, preempted_after))
            state = stream.state()
        monkeypatch.undo()
        with stream_of(engine, task, state, **settings) as stream:
            steps += steps_of(engine, stream, 12 - preempted_after)
    assert sorted(index for groups, _ in steps for index in indices(groups)) == list(range(24))
    (long,) = (group for group in steps[10][0] if group[0].prompt_index == 14)
    assert [sample.generated[0].version for sample in long] == [6, 6]


@pytest.mark.slow
def test_a_resume_with_less_staleness_keeps_to_it(tmp_path):
    leads = [4, 4, 4, 1, 1, 2]
    with Engine({1: 3}) as engine:
        steps = preempted_at_every_step(engine, task_with(sampling=LONG), tmp_path, leads)
    assert sorted(index for groups in steps for index in indices(groups)) == list(range(12))
    for step, (lead, groups) in enumerate(zip(leads, steps, strict=True)):
        assert min(sample.generated[0].version for sample in itertools.chain(*groups)) >= step - lead


def converse(saved, histories, needs_routes=False, **sampling):
    """Returns one session's replies, what the engine was asked, and the transcripts. Its letter is the version's."""
    asked, transcripts = [], Transcripts(saved)

    async def generate(request):
        asked.append(TOKENIZER.decode(request.prompt_ids))
        piece = [LETTERS[request.version], 0][: request.sampling.max_response_len]
        return Completion(piece, [-1.0] * len(piece), False, torch.zeros(len(request.prompt_ids) + len(piece) - 1))

    transcripts.begin(7, 0, 0)
    carrying = Carrying(Mock(generate=generate), lambda _: None, None, transcripts, needs_routes)
    carrying.release(int(bool(saved)))
    requests = [Request(ids(each), dataclasses.replace(SAMPLING, **sampling), 0, name_of(7)) for each in histories]
    return [asyncio.run(carrying.generate(each)) for each in requests], asked, transcripts.snapshot()


def test_an_old_reply_serves_only_the_same_history_and_sampling():
    saved = converse({}, ["1", "2", "3"])[2]
    assert converse(saved, ["1", "2", "3"], cache_salt="another job")[1] == []
    assert converse(saved, ["1", "other", "3"])[1] == ["other", "3"]
    assert converse(saved, ["1", "2"], temperature=0.5)[1] == ["1", "2"]
    assert converse(saved, ["1"])[2] == saved, "the turns that it has yet to come to are saved again"


def test_an_old_reply_gets_its_routes_from_the_engine_and_keeps_its_tokens():
    (first,), _, saved = converse({}, ["12"])
    (again,), asked, _ = converse(saved, ["12"], needs_routes=True)
    assert asked == ["12a"] and (again.ids, again.versions, len(again.routes)) == (first.ids, [(0, 0)], 3)


@pytest.mark.slow
def test_a_checkpoint_holds_them_in_a_file_under_its_checksums(model_folder, tmp_path):
    saved, checkpoints = converse({}, ["1"])[2], Checkpoints(tmp_path, 1, "fp32")
    progress = Progress(team(), trainer_for(model_folder), Mock(), checkpoints, Mock(text="", rows=[]), Mock())
    progress.complete_step(True, {"batches_taken": 1, KEY: saved})
    progress.finish()
    found = newest_whole(tmp_path, team())
    assert found.stream == {"batches_taken": 1} and "transcripts.json" in (found.path / "progress.json").read_text()
    assert converse(read_transcripts(found.path)[KEY], ["1"])[1] == []
