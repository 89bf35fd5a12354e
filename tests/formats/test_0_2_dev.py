"""`0.2-dev` is a project with each format that is new or changed since 0.1, without its code snapshots. Never edit it.

The real trainer made its jobs on a CPU. Those of the runner `site` went to a stand-in for Slurm, and never ran.
The report was written without its charts, to keep the sample small.
"""

import json
import shutil
from pathlib import Path

import pytest

from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import Damaged, read_record
from rollcall.cluster.state.budgets import Budget
from rollcall.cluster.state.inheritance import stored_lineage
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit.endings import owed_calls
from rollcall.evidence.report import page
from rollcall.spec import RunFolder, UserError
from rollcall.spec.manifest import checksum
from rollcall.spec.reads import noted_reads

SAMPLE = Path(__file__).parent / "0.2-dev"
pytestmark = pytest.mark.slow


@pytest.fixture
def stored(project, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "ask", lambda *_: "ClusterName = test\n")  # and its queue is empty
    monkeypatch.setenv("PATH", str(tmp_path))
    return project.at(shutil.copytree(SAMPLE, tmp_path / "stored"))


def jobs_of(stored):
    return {job["label"]: job for job in json.loads(stored.run("status", "--json", "*").out)}


def folder_of(stored, label):
    return RunFolder(Path(jobs_of(stored)[label]["folder"]))


def test_each_job_has_its_state(stored):
    jobs = jobs_of(stored)
    assert {label: (job["state"], job["step"]) for label, job in jobs.items()} == {
        "taught": ("succeeded", 2),
        "race lr=0.01": ("outranked", 2),
        "race lr=0.05": ("succeeded", 3),
        "next": ("succeeded", 7),
        "queued seed=0": ("lost", 0),
        "queued seed=1": ("unsubmitted", 0),
        "queued seed=2": ("cancelled", 0),
    }
    assert jobs["race lr=0.01"]["reason"] == "ranked 2 of 2 at step 2, with 0.52"
    assert jobs["race lr=0.05"]["reason"] == "winner, ranked 1 of 1 at the end, with 0.92"
    assert [(each["symptom"], each["first_step"]) for each in jobs["next"]["symptoms"]] == [("replies-cut", 1)]
    assert stored.found() == []


def test_the_queue_has_all_its_records(stored):
    ledger, jobs = Ledger(Store.of_project(stored.root)), jobs_of(stored)
    assert (ledger.damaged, ledger.sweep_of("race")) == ([], "sweep-1")
    assert all(claim.folder.read().specs[index].id == job for job, (claim, index) in ledger.claims.items())
    winner, child, dropped = (jobs[label]["id"] for label in ("race lr=0.05", "next", "queued seed=2"))
    assert ledger.claims[child][0].folder.verdict()["jobs"] == [winner]
    assert [(link["how"], link["job"]) for link in stored_lineage(ledger.store.run(child))] == [("chained", winner)]
    assert [name for name, _ in noted_reads(ledger.store.run(child))] == ["modulus-1.txt"]
    assert read_record(ledger.store.freed / f"{winner}.json") == {"step": 3, "attempts": 2}

    held = ledger.claims[dropped][0].folder
    assert held.dropped() == {dropped}
    assert Budget(ledger.store, held.read().budget).book(0, wanted=9) == {"allowed": 10, "booked": 1.5}
    assert [ending.runner for ending in owed_calls(ledger, [dropped], "slurm")] == ["site"]


def test_run_folders_and_the_report(stored, monkeypatch):
    monkeypatch.setattr(page, "draw_charts", lambda _: [])  # they would take a second
    bundles = [str(path.parent) for path in stored.root.glob("runs/**/manifest.json")]
    assert (len(bundles), stored.run("verify", *bundles).status) == (4, 0)
    then = json.loads(stored.read("runs/reports/race/report.json"))
    now = json.loads(stored.run("report", "--json", "race").out)
    figures = ("id", "state", "steps", "reward_last", "eval_reward")
    assert [[job[name] for name in figures] for job in now["jobs"]] == [
        [job[name] for name in figures] for job in then["jobs"]
    ]
    assert json.loads(stored.run("usage", "--json", "race").out)["total"]["attempts"] == 5
    samples = stored.run("samples", "--json", "--step", "all", jobs_of(stored)["next"]["id"])
    assert (len(samples.out.splitlines()), samples.err) == (7 * 4, "")


@pytest.mark.parametrize(("label", "step", "settings"), [("race lr=0.01", 2, {}), ("next", 7, {"lora": {"rank": 2}})])
def test_a_checkpoint_has_the_weights_that_were_exported_from_it(stored, label, step, settings):
    import torch
    from safetensors.torch import load_file
    from tests.support.samples import copied
    from tests.support.trainers import trainer_for

    from rollcall_runner.training.checkpoints import Checkpoints

    folder = folder_of(stored, label)
    export = json.loads(stored.run("export", "--json", "--step", str(step), folder.root.name).out)
    assert not export["is_new"]
    trainer = trainer_for(folder.start_model if settings else stored.root / "model", **settings)
    assert Checkpoints(folder.checkpoints, 1, "fp32").restore(trainer) == step
    exported = load_file(Path(export["path"], "model.safetensors"))
    torch.testing.assert_close(copied(trainer.weights()), exported, atol=1e-6, rtol=0)


def test_each_record_has_a_version():
    of_others = {"hf", "start", "exports", "inputs", "metadata.json"}  # Hugging Face's, the user's and Megatron's
    paths = [path for path in SAMPLE.glob("runs/**/*.json*") if of_others.isdisjoint(path.relative_to(SAMPLE).parts)]
    paths += [*SAMPLE.glob("runs/exports/*/rollcall.json"), *SAMPLE.glob("runs/*/logs/attempts/claims/*[!r]")]
    assert len(paths) > 80
    assert [path for path in paths if not all(type(row.get("version")) is int for row in records_in(path))] == []


def records_in(path):
    return [*map(json.loads, path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()])]


def as_if_newer(root, pattern):
    paths = sorted(root.glob(f"runs/{pattern}"))
    for path in paths:
        rows = [row | {"version": row["version"] + 1} for row in records_in(path)]
        sealed = (row | {"checksum": checksum(row)} if "checksum" in row else row for row in rows)
        path.write_text("".join(json.dumps(row) + "\n" for row in sealed))
    return paths


# NEXT and LOSER stand for the ids of two jobs.
NEWER = {
    ".resolved.json": "plan",
    ".state/ledger/*": "status *",
    ".state/batches/*/batch.json": "retry *-site-*",
    ".state/batches/*/receipt.json": "status *",
    ".state/batches/*/cancel-0.json": "status *",
    ".state/halvings/*.json": "status *",
    ".state/halvings/*/*": "status *",
    ".state/names/*": "status race",
    "NEXT/spec.json": "compare runs/NEXT runs/LOSER",
    "NEXT/result.json": "report --json NEXT",
    "NEXT/metrics.jsonl": "report --json NEXT",
    "NEXT/manifest.json": "verify runs/NEXT",
    "NEXT/samples/*": "samples NEXT",
    "NEXT/logs/reads-*": "status NEXT",
    "LOSER/checkpoints/*/progress.json": "export LOSER --step 2 -o again",
}


@pytest.mark.parametrize(("pattern", "command"), NEWER.items(), ids=NEWER)
def test_a_command_refuses_a_newer_version(stored, monkeypatch, pattern, command):
    def filled(text):
        return text.replace("NEXT", jobs["next"]["id"]).replace("LOSER", jobs["race lr=0.01"]["id"])

    monkeypatch.chdir(stored.root)
    monkeypatch.setattr(page, "draw_charts", lambda _: [])
    jobs = jobs_of(stored)
    paths = as_if_newer(stored.root, filled(pattern))
    _, *texts = stored.run(*filled(command).split())
    said = "".join(texts)
    assert "newer" in said and "Upgrade" in said, said
    assert any(path.name in said or path.parent.name in said for path in paths), said


@pytest.mark.parametrize(
    "pattern",
    [
        ".state/budgets/*/*",
        ".state/endings/*",
        ".state/freed/*",
        ".state/*/*/verdict.json",
        "*/lineage.json",
        "exports/*/rollcall.json",
    ],
)
def test_the_reader_of_the_other_records_refuses_a_newer_version(stored, pattern):
    (path,) = as_if_newer(stored.root, pattern)
    with pytest.raises(UserError, match="its format is newer") as refusal:
        read_record(path)
    assert not isinstance(refusal.value, Damaged)  # which its callers pass over
