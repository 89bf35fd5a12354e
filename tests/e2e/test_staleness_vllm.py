"""Conversations that run ahead of training in real vLLM servers, through an engine's death and a resume."""

import dataclasses
import json
import os
import re
import time

import psutil
import pytest
from tests.e2e.test_training_overlap import ENVIRONMENT
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, ROLLOUT, name_the_cpu_build_vllm
from tests.support.jobs import run_folder, small_job, start_runner
from tests.support.models import tiny_model

from rollcall.spec import EXIT_INTERRUPTED

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.skipif(ON_GPU or not PYTHON.exists(), reason="needs vLLM's CPU build"),
]
STEPS, PAUSE, GROUP = 12, 8, 8
# A turn ends at one of five tokens, so lengths have a long tail. The weights stay, so that every gap is rounding.
SETTINGS = {
    "environment": {"class": "talk:Letters", "max-turns": 3, "max-turn-len": 110},
    "stop_token_ids": [10, 20, 30, 40],
    "max_response_len": 400,
    "max_staleness": 3,
    "importance_cap": 2,
    "samples_per_prompt": GROUP,
    "steps": STEPS,
    "lr": 0.0,
}


def samples_of(folder, steps):
    lines = (line for step in steps for line in (folder.samples / f"step-{step:06}.jsonl").read_text().splitlines())
    return list(map(json.loads, lines))


def test_no_prompt_or_saved_turn_is_lost(tmp_path):
    (tmp_path / "talk.py").write_text(ENVIRONMENT)
    model, variables = tiny_model(tmp_path / "model"), name_the_cpu_build_vllm(tmp_path / "alias")
    variables |= {"ROLLCALL_VLLM_PYTHON": str(PYTHON), "TORCH_COMPILE_DISABLE": "1"}

    def start(rung, **layout):
        job = small_job(tmp_path, model, "bf16", **SETTINGS, **layout)
        folder = run_folder(tmp_path / "run", dataclasses.replace(job, provenance={"rung": rung}))
        return folder, start_runner(folder, os.environ | variables)

    folder, runner = start(PAUSE, rollout=ROLLOUT | {"router": "consistent_hash"}, cpu_ranks=3, rollout_gpus=2)
    try:
        while not folder.read_metrics():
            assert runner.poll() is None, runner.stdout.read()
            time.sleep(0.1)
        family = psutil.Process(runner.pid).children(recursive=True)
        next(process for process in family if "EngineCore" in " ".join(process.cmdline())).kill()
        output, _ = runner.communicate(timeout=200)
    finally:
        runner.terminate()
    assert runner.returncode == EXIT_INTERRUPTED and "goes on without an engine" in output, output
    saved = json.loads((folder.checkpoints / f"step-{PAUSE:06}/transcripts.json").read_bytes())["prompts"]

    # The one engine's cache now holds a fraction of the conversations under way, so it preempts some.
    cramped = ROLLOUT | {"extra-args": ["--num-gpu-blocks-override=80", "--block-size=32"]}
    folder, runner = start(None, rollout=cramped)
    try:
        output, _ = runner.communicate(timeout=200)
    finally:
        runner.terminate()
    assert runner.returncode == 0, output

    rows, samples = folder.read_metrics(), samples_of(folder, range(STEPS))
    assert sorted(each["prompt_index"] for each in samples) == sorted([*range(8)] * 3 * GROUP)
    assert any(len({version for *_, version in each.get("written_by", ())}) > 1 for each in samples)
    assert all(row["rollout/staleness"] <= 3 and row["rollout/turns_mean"] == 3 for row in rows)
    assert max(row["train/rollout_logprob_abs_diff"] for row in rows) < 0.02
    later = ["".join(map(chr, each["completion_ids"])) for each in samples_of(folder, range(PAUSE, STEPS))]
    sessions = [turns for prompt in saved.values() for turns in prompt["sessions"].values()]
    assert any(len(turns) > 1 for turns in sessions)
    for turns in sessions:
        assert any(all("".join(map(chr, turn["ids"])) in reply for turn in turns) for reply in later)
    assert re.search(r"(?m)^vllm:num_preemptions_total\S* [1-9]", (folder.logs / "prometheus-engine-0.txt").read_text())
