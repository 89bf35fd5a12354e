"""`0.1` is a project as that release left it, without its code snapshots. It must open for ever.

Never edit a stored sample. When a format changes, add a folder that the new code has written.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.registry.lock import read_lock
from rollcall.spec import JobSpec, RunFolder


@pytest.fixture
def stored(project, tmp_path):
    return project.at(shutil.copytree(Path(__file__).parent / "0.1", tmp_path / "stored"))


def test_configs_and_the_lock(stored):
    assert stored.found() == [("image-version", "warning", 31)]  # its image is not vLLM's
    assert [job["scenario"] for job in stored.plan("tiny-fp32-cpu-vllm")] == ["rl", "replay", "fixed-seq-len"]
    (pin,) = read_lock(stored.root).values()
    assert pin.digest in stored.read("images/lock.json") and pin.architectures == ("x86_64",)


def test_the_ledger_and_its_batches(stored):
    jobs = json.loads(stored.run("status", "--json").out)
    assert [(job["state"], job["step"]) for job in jobs] == [("outdated", 3), ("outdated", 0), ("succeeded", 0)]
    assert "scored the training file" in jobs[0]["reason"] and "built-in rewards" in jobs[1]["reason"]
    claim, _ = Ledger(Store.of_project(stored.root)).claims[jobs[0]["id"]]
    assert [spec.id for spec in claim.folder.read().specs] == [job["id"] for job in jobs]


@pytest.mark.slow
def test_run_folders_and_reports(stored, tmp_path):
    bundles = [str(path.parent) for path in stored.root.glob("runs/**/manifest.json")]
    assert (len(bundles), stored.run("verify", *bundles).status) == (4, 0)
    report = json.loads(stored.run("report", "--json").out)
    trained, replayed, served = report["jobs"]
    assert (trained["steps"], trained["state"], report["learning"][0]["prompts"]) == (3, "outdated", 2)
    assert trained["note"] == "the evaluation scored the training file (since corrected)"
    assert replayed["latency_p50_s"] > 0 and served["serving"][0]["output_tokens_per_s"] == 80

    assert (
        stored.run("verify", str(stored.root / "runs" / trained["id"]), "--unpack", str(tmp_path / "again")).status == 0
    )
    assert stored.at(tmp_path / "again").plan()[0]["settings"].items() >= {"lr": 0.01, "steps": 3}.items()


@pytest.mark.slow
def test_fixed_samples_are_judged(stored):
    (fused,) = [path.parent for path in stored.root.glob("runs/*/fixed-samples.json")]
    native = RunFolder(shutil.copytree(fused, fused.with_name("native")))
    spec = JobSpec.read(native.spec)
    dataclasses.replace(spec, settings=spec.settings | {"logp": "native"}).write(native.spec)
    verdict = json.loads(stored.run("compare", str(native.root), str(fused), "--json").out)
    conditions = {each["name"]: each["verdict"] for each in verdict["comparisons"][0]["conditions"]}
    assert (conditions["log-prob error"], conditions["gradient error"]) == ("pass", "pass")


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["the release's", "today's"])
def test_a_retry_resumes_a_checkpoint_to_the_weights_that_it_led_to(stored, request, runner):
    import torch
    from safetensors.torch import load_file

    (folder,) = [RunFolder(path.parent) for path in stored.root.glob("runs/*/checkpoints")]
    expected, earlier = load_file(folder.export / "model.safetensors"), folder.read_metrics()[:2]
    spec = JobSpec.read(folder.spec)
    snapshot = stored.root / "runs/.state/snapshots" / Path(spec.project_dir).parent.name
    source = Path(__file__).parents[2] if runner == "today's" else request.getfixturevalue("release")
    for package in ("deploy/rollcall", "runners/rollcall_runner", "kernels/rollcall_kernels"):
        shutil.copytree(source / package, snapshot / "code" / Path(package).name)
    shutil.copytree(folder.inputs, snapshot / "project")
    if runner == "today's":  # one reply has a special tag inside a character, and the release's reward did not see it
        reward = snapshot / "project/rewards.py"
        reward.write_text(
            reward.read_text().replace("ord, completion", r"ord, completion.replace('<system>\ufffd', '')")
        )
    folder.result.unlink()
    shutil.rmtree(folder.export)

    outcome = stored.run("retry", spec.id, "--wait")
    log = (folder.logs / "job.log").read_text()
    assert "Resumed from" in log and folder.result.exists(), (outcome, log)
    assert json.loads(folder.result.read_text())["status"] == "succeeded", log
    assert folder.read_metrics()[:2] == earlier
    torch.testing.assert_close(load_file(folder.export / "model.safetensors"), expected, atol=1e-4, rtol=0)
