"""A seeded job on the CPU trains the same weights, bit for bit, as it does with the release's runner."""

import os

import pytest
import torch
from safetensors.torch import load_file
from tests.support.jobs import fork_runner, run_folder, small_job, start_runner
from tests.support.models import tiny_model

pytestmark = pytest.mark.slow
MINE = """
import re

class Talk:
    def __init__(self, messages, answer): pass
    def step(self, reply): return "more"

def coarse(completion, answer):
    without_tags = re.sub("<(eos|user|assistant|system)>", "", completion)  # the release hid them from rewards
    return float(sum(map(ord, without_tags)) % 3 == 0)
"""
CASES = {
    "replicas": {
        **{"cpu_ranks": 2, "prompts_per_step": 3, "global_batch_size": 6, "resample_tied": 2, "kl_coef": 0.1},
        **{"environment": {"class": "mine:Talk", "max-turn-len": 2}, "max_response_len": 16},
    },
    "apart": {"cpu_ranks": 2, "rollout_gpus": 1, "importance_cap": 2.0, "algorithm": "dr-grpo"},
}


@pytest.mark.parametrize("case", CASES)
def test_same_weights(release, tmp_path, case):
    model = tiny_model(tmp_path / "model")
    spec = small_job(tmp_path / "project", model, reward="mine:coarse", **CASES[case])
    (tmp_path / "project/mine.py").write_text(MINE)
    then = os.environ | {"PYTHONPATH": ":".join(str(release / part) for part in ("deploy", "runners", "kernels"))}
    folders = [run_folder(tmp_path / name, spec) for name in ("then", "now")]
    for runner in [start_runner(folders[0], then), fork_runner(folders[1])]:
        output, _ = runner.communicate()
        assert runner.returncode == 0, output
    assert ['"prompt":' in (each.samples / "step-000000.jsonl").read_text() for each in folders] == [False, True]
    start, before, after = (load_file(path / "model.safetensors") for path in (model, *(f.export for f in folders)))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert not any(after[name].equal(start[name]) for name in after)
