"""Whole jobs whose generation runs ahead of training, with each rank in a process of its own."""

import json

import pytest
from tests.support.jobs import fork_runner, run_folder, small_job
from tests.support.models import tiny_model

from rollcall.spec import JobResult
from rollcall_runner.rl.prompt_queue import PromptQueue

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
    runner = fork_runner(folder)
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


WITHHOLDING = """
import collections, itertools
from rollcall_runner.rollout.embedded import EmbeddedEngine
class Silent:
    def __init__(self, messages, answer): ...
    def step(self, reply): ...
load, syncs = EmbeddedEngine.load_weights, itertools.count()
def withhold(engine, weights):
    load(engine, weights) if next(syncs) < 3 else collections.deque(weights, maxlen=0)
EmbeddedEngine.load_weights = withhold
"""


def test_colocated_ranks_with_stale_samples_stop_at_a_withheld_sync_and_owe_the_untrained_prompts(tmp_path):
    (tmp_path / "withholding.py").write_text(WITHHOLDING)
    stale = {"cpu_ranks": 2, "max_staleness": 3, "importance_cap": 2.0, "environment": {"class": "withholding:Silent"}}
    data = {
        "data": {"path": "prompts.jsonl", "shuffle": False},
        "eval": {"data": {"path": "held.jsonl"}, "interval": 2},
    }
    (tmp_path / "held.jsonl").write_text('{"prompt": "Say more.", "answer": "1"}\n')
    job = small_job(tmp_path, tiny_model(tmp_path / "model"), steps=4, max_response_len=32, **stale, **data)
    folder = run_folder(tmp_path / "run", job)
    output, _ = fork_runner(folder).communicate()
    assert "new weights no longer reach the engine" in output and "saved at step 3," in output, output

    rows = folder.read_metrics()
    assert rows[-1]["rollout/staleness"] > 0 and "eval/reward_mean" in rows[1]
    assert all(row["train/probe_logprob_abs_diff"] < 1e-4 for row in rows)
    lines = [line for file in folder.samples.glob("step-*") for line in file.read_text().splitlines()]
    trained = {json.loads(line)["prompt_index"] for line in lines}
    state = json.loads((folder.checkpoints / "step-000003/progress.json").read_text())["stream"]
    assert sorted([*trained, *PromptQueue(state, 0).begin(2)]) == list(range(8))
