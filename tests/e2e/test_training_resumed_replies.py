"""A job with `max-staleness` stops, and goes on with its engines' replies on another number of engines."""

import dataclasses
import json

import pytest
from tests.support.jobs import run_folder, small_job, start_runner
from tests.support.models import tiny_model

from rollcall.spec import EXIT_INTERRUPTED

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_every_saved_reply_is_trained_on(tmp_path):
    model, stale = tiny_model(tmp_path / "model"), {"max_staleness": 3, "importance_cap": 2, "max_response_len": 24}
    for engines, rung, status in ((2, 2, EXIT_INTERRUPTED), (1, None, 0)):
        job = small_job(tmp_path, model, steps=6, save_interval=1, cpu_ranks=1 + engines, rollout_gpus=engines, **stale)
        folder = run_folder(tmp_path / "run", dataclasses.replace(job, provenance={"rung": rung}))
        runner = start_runner(folder)
        output = runner.communicate()[0]
        assert runner.returncode == status, output
        if rung:
            saved = json.loads((folder.checkpoints / "step-000002/transcripts.json").read_bytes())["prompts"]
    begun = [turns[0]["ids"] for prompt in saved.values() for turns in prompt["sessions"].values() if turns]
    lines = (line for step in range(2, 6) for line in (folder.samples / f"step-{step:06}.jsonl").open())
    trained = [json.loads(line)["completion_ids"] for line in lines]
    assert len(saved) == 4 and any(begun)
    assert all(any(reply[: len(ids)] == ids for reply in trained) for ids in begun)
    assert 1 <= folder.read_metrics()[2]["rollout/staleness"] <= 3
