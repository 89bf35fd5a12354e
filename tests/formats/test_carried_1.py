"""`carried-1` holds a checkpoint with carried replies, in version 1 of `transcripts.json`, of 0.1's model."""

import json
import shutil
from pathlib import Path

import pytest
from tests.support.jobs import fork_runner, run_folder, small_job

HERE = Path(__file__).parent
SETTINGS = {"steps": 6, "save_interval": 2, "max_staleness": 3, "importance_cap": 2, "max_response_len": 24}


@pytest.mark.slow
def test_its_replies_are_trained_on(tmp_path):
    """A reply is found by a hash of its request, so a new field of the sampling must not change that hash."""
    folder = run_folder(tmp_path / "run", small_job(tmp_path, HERE / "0.1/model", **SETTINGS))
    shutil.copytree(HERE / "carried-1", folder.checkpoints)
    prompts = json.loads((folder.checkpoints / "step-000002/transcripts.json").read_bytes())["prompts"]
    runner = fork_runner(folder)
    output = runner.communicate()[0]
    assert runner.returncode == 0, output

    saved = [turns[0]["ids"] for prompt in prompts.values() for turns in prompt["sessions"].values() if turns]
    trained = [json.loads(line)["completion_ids"] for path in folder.samples.iterdir() for line in path.open()]
    assert any(saved) and len(trained) == 4 * 8
    assert all(any(reply[: len(ids)] == ids for reply in trained) for ids in saved)
    assert folder.read_metrics()[2]["rollout/staleness"] >= 1
