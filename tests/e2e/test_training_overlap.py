"""Generation during training, in conversations, with the trainer and the engine in processes of their own."""

import json

import pytest
from tests.support.jobs import run_folder, small_job, start_runner
from tests.support.models import tiny_model

from rollcall.spec import JobResult

pytestmark = pytest.mark.slow
ENVIRONMENT = """
class Letters:
    def __init__(self, messages, answer):
        self.said = ""
    def step(self, reply):
        self.said += reply
        return {"role": "user", "content": "GO ON"}
    def reward(self):
        return sum("a" <= c <= "z" for c in self.said) / 8
"""


def test_it_learns_one_step_behind(tmp_path):
    (tmp_path / "talk.py").write_text(ENVIRONMENT)
    environment = {"class": "talk:Letters", "max-turns": 2, "max-turn-len": 4}
    apart = {"cpu_ranks": 2, "rollout_gpus": 1, "overlap": True, "importance_cap": 2.0, "resample_tied": 1}
    sizes = {"steps": 14, "samples_per_prompt": 8, "max_response_len": 20, "lr": 5e-3}
    job = small_job(tmp_path, tiny_model(tmp_path / "model"), environment=environment, **apart, **sizes)
    folder = run_folder(tmp_path / "run", job)
    runner = start_runner(folder)
    output, _ = runner.communicate()
    assert runner.returncode == 0, output

    rows, summary = folder.read_metrics(), JobResult.read(folder.result).summary
    assert summary["reward_last"] > summary["reward_first"] + 0.3
    assert [row["rollout/staleness"] for row in rows] == [0] + [1] * 13
    assert rows[0]["train/rollout_logprob_abs_diff"] < 1e-4 < 1e-2 < rows[1]["train/rollout_logprob_abs_diff"]
    assert all(row["train/probe_logprob_abs_diff"] < 1e-4 and 0 < row["perf/idle_share"] < 1 for row in rows)
    assert {row["rollout/turns_mean"] for row in rows} == {2}
    samples = [json.loads(line) for file in folder.samples.glob("step-*") for line in file.read_text().splitlines()]
    assert {each["prompt_index"] for each in samples} == set(range(8))
    assert {each["step"] - version for each in samples for *_, version in each.get("written_by", ())} <= {0, 1}
