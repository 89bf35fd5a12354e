"""The runner as the launcher starts it, with the embedded engine."""

import dataclasses
import hashlib
import json
import shutil
import signal
import time

import pytest
import yaml
from tests.support.jobs import REWARD, fork_runner, run_folder, small_job, start_runner
from tests.support.models import tiny_model
from tests.support.samples import MOE

from rollcall.cluster.state.inheritance import inherit, stored_lineage
from rollcall.cluster.state.store import Store
from rollcall.config.paths import kit_dir
from rollcall.spec import EXIT_INTERRUPTED, JobResult
from rollcall.spec.lineage import Link

pytestmark = pytest.mark.slow
SETTINGS = {"steps": 16, "samples_per_prompt": 8, "save_interval": 3, "adam_betas": {"second": 0.99}}
# No two steps have the same rate, so a resumed or extended run equals an unbroken one only if it keeps them all.
SETTINGS |= {"lr_schedule": {"warm-up": 2, "decay": "cosine", "steps": 40}}
# Eight prompts at two a step: the first signal comes at the end of an epoch, the second two steps past a checkpoint.
# For the signal 0, the reward raises.
SIGNALLING = f"""
import os, pathlib, time, urllib.parse
{REWARD.replace("letters", "plain")}
calls = 0
def letters(completion, answer):
    global calls
    calls += 1
    plan = pathlib.Path(__file__).with_name("signal")
    if plan.exists() and calls == int(plan.read_text().split()[0]):
        if number := int(plan.read_text().split()[1]):
            os.kill(os.getppid(), number)
            time.sleep(0.1)
        else:
            os.system("echo a child says $JUDGE_API_KEY >&2")
            raise ConnectionError("503 for ?key=" + urllib.parse.quote_plus(os.environ.get("JUDGE_API_KEY", "")))
    return plain(completion, answer)
"""
# The reward raises in the evaluation after the eighth step.
FAILING_LAST = f"""
import pathlib
{REWARD.replace("letters", "plain")}
calls = 0
def letters(completion, answer):
    global calls
    calls += pathlib.Path(__file__).with_name("run").joinpath("samples/step-000006.jsonl").exists()
    return plain(completion, answer) / (calls <= SAMPLES_A_RANK)
"""


def finish(folder, says=(), start=fork_runner):
    runner = start(folder)
    output, _ = runner.communicate()
    assert "Traceback" not in output.replace("The reward failed.\nTraceback", ""), output
    assert all(words in output for words in says), output
    return runner.returncode


def saved(folder):
    return [int(path.name.removeprefix("step-")) for path in sorted(folder.checkpoints.glob("step-*"))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    """It is no fork, so the runs that must equal it have another hash seed."""
    project = tmp_path_factory.mktemp("project")
    folder = run_folder(project / "run", small_job(project, model, **SETTINGS))
    assert finish(folder, start=start_runner) == 0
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
    assert [row["train/lr"] for row in rows[:3]] == [0, 0.005, 0.01] and rows[15]["train/lr"] < 0.008
    assert set(rows[0]) >= {
        *(f"train/{name}" for name in ("entropy", "clipped_share", "ratio_max", "rollout_ratio_max")),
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


# The loss is NaN from the third step on. A job imports its environment into the trainer's process.
DIVERGING = """
import pathlib
from rollcall_runner.training.optimizer import Optimizer
class Silent:
    def __init__(self, messages, answer): ...
    def step(self, reply): ...
third, finite = pathlib.Path(__file__).with_name("run") / "samples/step-000001.jsonl", Optimizer.gradient_size
Optimizer.gradient_size = lambda self: float("nan") if third.exists() else finite(self)
"""


def test_an_update_that_fails_before_it_changes_the_weights_loses_no_step(tmp_path, model):
    job = small_job(
        tmp_path,
        model,
        cpu_ranks=3,
        rollout_gpus=1,
        overlap=True,
        importance_cap=2,
        environment={"class": "diverging:Silent"},
    )
    folder = run_folder(tmp_path / "run", job)
    (tmp_path / "diverging.py").write_text(DIVERGING)
    assert finish(folder, ["is not finite", "saved at step 2,"]) == 1
    assert saved(folder) == [2] and len(folder.read_metrics()) == 2


def test_a_finished_job_is_not_run_again(unbroken):
    before = unbroken.metrics.read_bytes()
    (unbroken.root / "later.txt").touch()
    assert finish(unbroken) == 0
    assert unbroken.metrics.read_bytes() == before
    assert "later.txt" not in unbroken.manifest.read_text()


def test_a_run_that_is_warned_killed_damaged_and_fails_ends_equal_to_an_unbroken_one(
    tmp_path, model, unbroken, monkeypatch
):
    folder = run_folder(tmp_path / "run", small_job(tmp_path, model, **SETTINGS))
    (tmp_path / "my_reward.py").write_text(SIGNALLING)

    (tmp_path / "signal").write_text(f"{4 * 16} {signal.SIGUSR2}")
    assert finish(folder) == EXIT_INTERRUPTED
    assert len(folder.read_metrics()) == 4
    assert not folder.result.exists()

    (tmp_path / "signal").write_text(f"{5 * 16} {signal.SIGKILL}")
    assert finish(folder) == -signal.SIGKILL
    assert len(folder.read_metrics()) == 8
    assert saved(folder) == [4, 6]

    folder.metrics.write_bytes(bytes(512) + folder.metrics.read_bytes()[512:-9])
    with (folder.checkpoints / "step-000006/__0_0.distcp").open("r+b") as file:
        file.seek(20_000)
        file.write(b"\1" * 512)
    monkeypatch.setenv("JUDGE_API_KEY", "made-up/0123456789")
    (tmp_path / "signal").write_text(f"{6 * 16 + 1} 0")
    masked = [f"a child says {'*' * 18}\n", f"?key={'*' * 20}"]
    assert finish(folder, ["step-000006 is damaged", "Training from step 5;", "saved at step 10", *masked]) == 1
    assert saved(folder) == [9, 10]
    assert not [path for path in folder.root.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]

    (tmp_path / "signal").unlink()
    assert finish(folder) == 0
    assert saved(folder) == [15, 16]

    shutil.rmtree(folder.export)  # as if it were killed in its export
    for path in (folder.result, folder.manifest, folder.metrics):
        path.unlink()
    (tmp_path / "signal").write_text("1 0")  # no reward is needed any more
    assert finish(folder) == 0
    ours, theirs = (
        JobResult.read(each.result).summary | {"seconds": 0, "checkpoint": ""} for each in (folder, unbroken)
    )
    assert ours == theirs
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


def test_the_pregate_layout_learns_through_a_ranks_death_a_warning_and_a_failed_evaluation(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_moe", **MOE, tie_word_embeddings=False)
    held_out = {"data": {"path": "prompts.jsonl"}, "interval": 3, "max-prompts": 5, "temperature": 1.0}
    folder = run_folder(tmp_path / "run", small_job(tmp_path, model, "bf16", eval=held_out, **pregate_layout()))
    (tmp_path / "my_reward.py").write_text(SIGNALLING)

    (tmp_path / "signal").write_text(f"8 {signal.SIGKILL}")
    assert finish(folder) == 1
    assert JobResult.read(folder.result).error.startswith("trainer rank ")
    assert "was killed by SIGKILL" in JobResult.read(folder.result).error

    (tmp_path / "signal").unlink()
    runner = fork_runner(folder)
    while not folder.read_metrics():
        assert runner.poll() is None, runner.communicate()[0]
        time.sleep(0.02)
    runner.send_signal(signal.SIGUSR2)
    runner.communicate()
    assert runner.returncode == EXIT_INTERRUPTED

    (tmp_path / "my_reward.py").write_text(f"{FAILING_LAST}SAMPLES_A_RANK = {4 * pregate_layout()['prompts-per-step']}")
    assert finish(folder, ["in letters", "ZeroDivisionError", "saved at step 8"]) == 1
    assert "eval/reward_mean" not in folder.read_metrics()[7]

    (tmp_path / "my_reward.py").write_text(REWARD)
    assert finish(folder) == 0
    rows, summary = folder.read_metrics(), JobResult.read(folder.result).summary
    assert [row["step"] for row in rows] == list(range(8))
    assert [row["step"] for row in rows if "eval/reward_mean" in row] == [2, 5, 7]
    assert len((folder.samples / "eval-000000.jsonl").read_text().splitlines()) == 5
    assert summary["eval_last"] > summary["eval_first"] + 0.3
    assert summary["logprob_gap_max"] < 0.1


def test_more_steps_end_equal_to_an_unbroken_run(tmp_path, model, unbroken):
    short = run_folder(tmp_path / "short", small_job(tmp_path, model, **SETTINGS | {"steps": 5}))
    assert finish(short) == 0
    spec = dataclasses.replace(small_job(tmp_path, model, **SETTINGS), id="long")
    inherit(Store(tmp_path), spec, Link("extended", "short", 5))
    shutil.rmtree(short.root)
    lineage = stored_lineage(Store(tmp_path).run("long"))
    folder = run_folder(tmp_path / "long", dataclasses.replace(spec, provenance={"lineage": lineage}))
    assert finish(folder, ["extended from step 5 of short", "Training from step 6"]) == 0
    for name in ("checkpoints/hf/model.safetensors", *(f"samples/step-{step:06}.jsonl" for step in range(16))):
        assert (folder.root / name).read_bytes() == (unbroken.root / name).read_bytes(), name
    assert json.loads(folder.manifest.read_text())["lineage"] == lineage and len(folder.read_metrics()) == 16
