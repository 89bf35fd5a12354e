"""The runner as the launcher starts it, with the embedded engine."""

import hashlib
import json
import signal
import time

import pytest
import yaml
from tests.support.jobs import REWARD, run_folder, small_job, start_runner
from tests.support.models import tiny_model
from tests.support.trajectories import MOE

from rollcall.config.paths import kit_dir
from rollcall.spec import EXIT_INTERRUPTED, JobResult

pytestmark = pytest.mark.slow
SETTINGS = {"steps": 16, "samples_per_prompt": 8, "save_interval": 3}
# Eight prompts at two a step: the first signal comes at the end of an epoch, the second two steps past a checkpoint.
SIGNALLING = f"""
import os, pathlib, torch
{REWARD.replace("letters", "plain")}
calls = 0
def letters(completion, answer):
    global calls
    calls += torch.distributed.get_rank() == 0
    plan = pathlib.Path(__file__).with_name("signal")
    if plan.exists() and calls == int(plan.read_text().split()[0]):
        os.kill(os.getpid(), int(plan.read_text().split()[1]))
    return plain(completion, answer)
"""


def finish(folder):
    runner = start_runner(folder)
    output, _ = runner.communicate()
    assert "Traceback" not in output, output
    return runner.returncode


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    project = tmp_path_factory.mktemp("project")
    folder = run_folder(project / "run", small_job(project, model, **SETTINGS))
    assert finish(folder) == 0
    return folder


def test_it_learns_and_the_engine_follows_the_trainer(unbroken):
    summary = JobResult.read(unbroken.result).summary
    assert summary["reward_last"] > summary["reward_first"] + 0.3
    assert summary["logprob_gap_max"] < 1e-4
    assert (summary["logp_backend"], summary["fallbacks"]) == ("torch", 0)
    assert summary["updates"] == sum(row["train/grad_norm"] > 0 for row in unbroken.read_metrics()) > 0


def test_the_run_folder(unbroken):
    rows = unbroken.read_metrics()
    assert [row["step"] for row in rows] == list(range(16))
    assert set(rows[0]) >= {
        *(f"rollout/{name}" for name in ("reward_mean", "response_len_mean", "tokens_per_s")),
        *(f"train/{name}" for name in ("loss", "grad_norm", "logprob_mean", "rollout_logprob_abs_diff")),
        *(f"perf/{name}_s" for name in ("step", "rollout", "train", "logprob", "weight_sync")),
        "perf/peak_vram_bytes",
    }
    samples = [json.loads(line) for line in (unbroken.samples / "step-000015.jsonl").read_text().splitlines()]
    assert sum(sample["reward"] for sample in samples) / 16 == pytest.approx(rows[15]["rollout/reward_mean"])
    files = json.loads(unbroken.manifest.read_text())["files"]
    for name in ("result.json", "metrics.jsonl", "checkpoints/hf/model.safetensors"):
        assert files[name]["sha256"] == hashlib.sha256((unbroken.root / name).read_bytes()).hexdigest()


def test_a_finished_job_is_not_run_again(unbroken):
    before = unbroken.metrics.read_bytes()
    (unbroken.root / "later.txt").touch()
    assert finish(unbroken) == 0
    assert unbroken.metrics.read_bytes() == before
    assert "later.txt" not in unbroken.manifest.read_text()


def test_a_run_that_is_warned_then_killed_ends_equal_to_an_unbroken_one(tmp_path, model, unbroken):
    folder = run_folder(tmp_path / "run", small_job(tmp_path, model, **SETTINGS))
    (tmp_path / "my_reward.py").write_text(SIGNALLING)

    (tmp_path / "signal").write_text(f"{4 * 16} {signal.SIGUSR2}")
    assert finish(folder) == EXIT_INTERRUPTED
    assert len(folder.read_metrics()) == 4
    assert not folder.result.exists()

    (tmp_path / "signal").write_text(f"{5 * 16} {signal.SIGKILL}")
    assert finish(folder) == -signal.SIGKILL
    assert len(folder.read_metrics()) == 8
    with folder.metrics.open("a") as file:
        file.write('{"step": 8, "rollout/rew')

    (tmp_path / "signal").unlink()
    assert finish(folder) == 0
    for key in ("step", "train/loss", "train/rl_kernel_linear_logp_token_count_total"):
        assert [row[key] for row in folder.read_metrics()] == [row[key] for row in unbroken.read_metrics()]
    assert (folder.export / "model.safetensors").read_bytes() == (unbroken.export / "model.safetensors").read_bytes()


def test_a_model_that_cannot_be_had_fails_with_its_place(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = run_folder(tmp_path / "run", small_job(tmp_path, "nobody/no-such-model"))
    assert finish(folder) == 1
    assert JobResult.read(folder.result).error.startswith("configs/test-master.yaml:9: model nobody/no-such-model: ")


def pregate_layout():
    """The shipped entry's layout and memory settings, on processes in the place of its GPUs."""
    entry = yaml.safe_load((kit_dir() / "configs/nvidia-master.yaml").read_text())["qwen3moe-bf16-h100-vllm"]
    scenario = entry["scenarios"]["rl"][0]
    (row,) = scenario["search-space"]
    layout = {name: row[name] for name in ("tp", "ep", "cp", "rollout-tp")} | {"cpu-ranks": row["gpus"]}
    names = ("grad-dtype", "optimizer", "recompute", "max-tokens-per-gpu", "prompts-per-step")
    kept = {name: scenario[name] for name in names}
    return layout | kept | {"samples-per-prompt": 8, "steps": 8, "lr": 5e-3}


def test_the_pregate_layout_learns_through_a_warning_and_a_ranks_death(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_moe", **MOE, tie_word_embeddings=False)
    held_out = {"data": {"path": "prompts.jsonl"}, "interval": 3, "max-prompts": 5, "temperature": 1.0}
    folder = run_folder(tmp_path / "run", small_job(tmp_path, model, "bf16", eval=held_out, **pregate_layout()))
    (tmp_path / "my_reward.py").write_text(SIGNALLING)

    (tmp_path / "signal").write_text(f"8 {signal.SIGKILL}")
    assert finish(folder) == 1
    assert JobResult.read(folder.result).error.startswith("trainer rank 0 was killed by SIGKILL")

    (tmp_path / "signal").unlink()
    runner = start_runner(folder)
    while not folder.read_metrics():
        assert runner.poll() is None, runner.stdout.read()
        time.sleep(0.02)
    runner.send_signal(signal.SIGUSR2)
    runner.communicate()
    assert runner.returncode == EXIT_INTERRUPTED

    assert finish(folder) == 0
    rows, summary = folder.read_metrics(), JobResult.read(folder.result).summary
    assert [row["step"] for row in rows] == list(range(8))
    assert [row["step"] for row in rows if "eval/reward_mean" in row] == [2, 5, 7]
    assert len((folder.samples / "eval-000000.jsonl").read_text().splitlines()) == 5
    assert summary["eval_last"] > summary["eval_first"] + 0.3
    assert summary["logprob_gap_max"] < 0.1
