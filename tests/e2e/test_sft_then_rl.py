"""`sft` jobs with the real commands and the real trainer."""

import csv
import json
import os
import re

import pytest
from tests.support.models import tiny_model
from tests.support.sft import write_rows
from tests.support.sweeps import SweepProject, wait_for

from rollcall.spec import RunFolder

pytestmark = pytest.mark.slow
HELD_OUT = {"data": {"path": "held-out.jsonl"}}
SFT = {"name": "taught", "data": {"path": "data.jsonl"}, "eval": HELD_OUT, "steps": 12, "prompts-per-step": 4}
SFT |= {"lr": 0.01, "search-space": [{"seed": 0}]}


@pytest.fixture
def project(tmp_path):
    environment = {"PYTHONPATH": os.getenv("PYTHONPATH", "")}
    project = SweepProject(tmp_path / "project", environment=environment, scripted=False)
    tiny_model(project.root / "model")
    for name, numbers in (("data", range(8)), ("held-out", (8, 9))):
        write_rows(project.root / f"{name}.jsonl", [{"prompt": f"Say {n}.", "answer": "ok"} for n in numbers])
    yield project
    project.clean_up()


def configure(project, **scenarios):
    master = json.loads((project.configure().root / "configs/test-master.yaml").read_text())
    project.write("configs/test-master.yaml", {key: entry | {"scenarios": scenarios} for key, entry in master.items()})


def folder_of(project, job):
    return RunFolder(project.runs / job["id"])


def test_rl_starts_from_sft_in_one_submission(project):
    rl = {"name": "practised", "from": "taught", "data": SFT["data"], "eval": HELD_OUT, "reward": "exact", "steps": 1}
    rl |= {"prompts-per-step": 2, "max-response-len": 6, "rollout": {"engine": "embedded"}, "search-space": [{}]}
    configure(project, rl=[rl], sft=[SFT])
    assert "held-out loss" in project.rollcall("run", patience_s=600)
    jobs = {job["label"]: job for job in project.jobs()}
    taught, practised = jobs["taught"], folder_of(project, jobs["practised"]).read_metrics()[0]
    assert taught["summary"]["eval_loss_last"] < 0.5 and taught["summary"]["eval_loss_first"] > 4
    # The model of random weights now gives the reply that it was taught, and ends its turn.
    assert [practised[f"eval_initial/{name}"] for name in ("reward_mean", "response_len_mean")] == [1, 3]
    assert "generates nothing" in project.rollcall("samples", taught["id"], status=1)
    assert "with a held-out loss of" in project.rollcall("export", taught["id"], "--step", "best")


@pytest.mark.long
def test_every_layout_learns_what_one_process_does(project):
    layouts = [{}, {"cpu-ranks": 2}, *({"cpu-ranks": 2, name: 2} for name in ("tp", "pp", "cp"))]
    write_rows(project.root / "held-out.jsonl", [{"prompt": "Say it.", "answer": "ok, ok"}])  # a replica gets none
    configure(project, sft=[SFT | {"steps": 2, "lr": 1e-3, "search-space": layouts}])
    project.rollcall("run", "--set", "precision=fp32", patience_s=900)
    names = ("train/loss", "train/grad_norm", "eval/loss")
    single, *others = ([folder_of(project, job).read_metrics()[-1][name] for name in names] for job in project.jobs())
    assert others == [pytest.approx(single, rel=1e-4)] * 4


@pytest.mark.long
def test_the_daily_commands_on_a_halving_of_sft_jobs(project):
    configure(project, sft=[SFT | {"steps": 4, "halving": {"at": [2]}, "search-space": [{"lr": [1e-5, 0.01]}]}])
    assert "    + ok<eos>\n" in project.rollcall("try")
    project.rollcall("run", patience_s=900)
    slow, winner = project.jobs()
    assert (slow["state"], winner["state"]) == ("outranked", "succeeded")
    project.rollcall("report", "-o", str(project.root / "report"))
    assert "Held-out loss" in (project.root / "report/report.html").read_text()
    rows = {row["id"]: row for row in csv.DictReader((project.root / "report/jobs.csv").read_text().splitlines())}
    assert float(rows[winner["id"]]["eval_loss"]) == pytest.approx(winner["summary"]["eval_loss_last"])
    assert "Step 2 of" in project.rollcall("export", winner["id"], "--step", "2")
    assert "no rewards" in project.rollcall("compare", slow["id"], winner["id"], "--gate", "paired", status=1)

    unpacked = project.root.parent / "unpacked"
    project.rollcall("verify", str(project.runs / winner["id"]), "--unpack", str(unpacked))
    assert "sft taught" in project.rollcall("plan", "-C", str(unpacked))

    branch = {"from": f"{winner['id']}@2", "data": SFT["data"], "rollout": {"engine": "embedded"}, "search-space": [{}]}
    configure(project, rl=[branch])
    assert f"Use `from: {winner['id']}`" in project.rollcall("submit", status=1)


@pytest.mark.long
def test_a_gate_and_compare_judge_the_held_out_loss_and_more_steps_go_on(project):
    gate = {"kind": "metrics", "baseline": {"lr": 1e-5}, "candidate": {"lr": 0.01}, "min-steps": 3, "warm-up": 0}
    gate |= {"require": [{"metric": "eval/loss", "is": "lower"}]}
    configure(
        project, sft=[SFT | {"steps": 3, "gate": gate, "search-space": [{"lr": [1e-5, 0.01], "seed": [0, 1, 2]}]}]
    )
    assert "says pass: eval/loss lower" in project.rollcall("run", patience_s=900)
    assert "eval/loss lower" in project.rollcall("compare", "lr=0.01", "lr=0.00001", status=1)
    project.rollcall("report", "-o", str(project.root / "report"))
    assert "eval/loss lower" in (project.root / "report/report.md").read_text()

    configure(project, sft=[SFT | {"steps": 5}])
    project.rollcall("run", patience_s=600)
    (longer,) = project.jobs()
    assert "Training from step 4" in (folder_of(project, longer).logs / "job.log").read_text()


@pytest.mark.long
def test_a_cancelled_job_has_saved_its_steps(project):
    configure(project, sft=[SFT | {"steps": 10**6, "lr": 1e-4, "cpu-ranks": 2}])
    project.rollcall("submit")
    wait_for(lambda: len(project.steps()) >= 2, "two steps")
    assert re.search(r"running .* loss \d", project.rollcall("status", status=None))
    project.rollcall("cancel", "*")
    (job,) = project.finish()
    assert job["state"] == "cancelled"
    assert f"Step {len(project.steps())} of" in project.rollcall("export", job["id"])
