"""`rollcall export` on the runs of release 0.1. One keeps step 2, and its own model of step 3."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from tests.support.project import project as sandbox  # noqa: F401

import rollcall

JOB, RELEASE = "38e072e1a543", Path(__file__).parents[1] / "formats/0.1"


@pytest.fixture
def stored(sandbox):  # noqa: F811
    shutil.copytree(RELEASE / "runs", sandbox.root / "runs")
    sandbox.job = sandbox.root / "runs" / JOB
    return sandbox


def evaluate(stored, *scores):
    rows = (
        {"step": step, "eval/reward_mean": score, "eval_initial/reward_mean": 0.7} for step, score in enumerate(scores)
    )
    (stored.job / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.mark.slow
def test_the_best_step_of_a_job_that_never_ended_is_exported_once(stored):
    final = load_file(stored.job / "checkpoints/hf/model.safetensors")
    shutil.rmtree(stored.job / "checkpoints/hf")
    evaluate(stored, 0.1, 0.6, 0.5)
    outcome = stored.run("export", JOB, "--step", "best", "--model", str(RELEASE / "model"))
    assert outcome.out == f"{stored.root}/runs/exports/{JOB}-step-2\n", outcome.err
    assert "held-out reward of 0.600" in outcome.err and "higher before training: 0.700" in outcome.err
    start, ours = (load_file(Path(each) / "model.safetensors") for each in (RELEASE / "model", outcome.out.strip()))
    assert ours.keys() == final.keys()
    for name, tensor in ours.items():  # it lies between the two
        assert 0 < abs(tensor - final[name]).max() < abs(start[name] - final[name]).max(), name
    again = rollcall.load(stored.root).export(JOB)
    assert (again.step, again.is_new, again.eval_reward) == (2, False, 0.6)


def test_the_final_model_is_pointed_to_or_copied_and_verified(stored, tmp_path):
    assert stored.run("export", JOB).out == f"{stored.job}/checkpoints/hf\n"
    stored.job.chmod(0o700)
    assert json.loads(stored.run("export", JOB, "-o", str(tmp_path / "a"), "--json").out)["step"] == 3
    assert (tmp_path / "a/config.json").stat().st_nlink == 1 and not (tmp_path / "a").stat().st_mode & 0o077
    stored.append(f"runs/{JOB}/checkpoints/hf/config.json", " ")
    assert "config.json has changed" in stored.run("export", JOB, "-o", str(tmp_path / "b")).err
    assert not list(tmp_path.glob("*b*"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([JOB, "--step", "1"], "has no checkpoint of step 1. It keeps steps 2, 3."),
        ([JOB, "--step", "first"], "is no step"),
        (
            [JOB, "--step", "best"],
            "best at step 1, of which it has no checkpoint. It keeps steps 2, 3. The best of those is --step 2",
        ),
        ([JOB, "-o", "configs"], "exists, and is not this step's export"),
        ([JOB, "-o", f"runs/{JOB}/mine"], "in the job's own folder"),
        (["8e5c"], "trains nothing"),
    ],
)
def test_what_cannot_be_exported_says_why(stored, monkeypatch, arguments, said):
    monkeypatch.chdir(stored.root)
    evaluate(stored, 0.9, 0.6, 0.5)
    outcome = stored.run("export", *arguments)
    assert (outcome.status, said in outcome.err) == (1, True), outcome.err
