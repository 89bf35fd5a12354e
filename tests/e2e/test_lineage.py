"""Going on from earlier jobs, with the real commands and the real trainer."""

import csv
import json
import os

import pytest
from tests.support.models import tiny_model
from tests.support.sweeps import SweepProject

from rollcall.cluster.state.inheritance import saved_steps
from rollcall.spec import RunFolder
from rollcall.spec.kept_steps import best_step

pytestmark = [pytest.mark.slow, pytest.mark.long]
SMALL = {"rollout": {"engine": "embedded"}, "reward": "mine:letters", "prompts_per_step": 2, "samples_per_prompt": 4}
SMALL |= {"max_response_len": 6, "lr": 0.01, "eval": {"data": {"path": "held-out.jsonl"}}}
REWARD = "def letters(completion, answer):\n    return sum('a' <= c <= 'z' for c in completion) / 6{}\n"


@pytest.fixture
def project(tmp_path):
    project = SweepProject(
        tmp_path / "project", environment={"PYTHONPATH": os.getenv("PYTHONPATH", "")}, scripted=False
    )
    tiny_model(project.root / "model")
    for name, numbers in (("data", range(8)), ("held-out", range(20, 24))):
        project.write(
            f"{name}.jsonl", "".join(json.dumps({"prompt": f"Say {n}.", "answer": n}) + "\n" for n in numbers)
        )
    project.write("mine.py", REWARD.format(""))
    yield project
    project.clean_up()


def test_a_fixed_reward_goes_on_in_another_layout_as_the_failure_advises(project):
    project.write("mine.py", REWARD.format(" / (str(answer) != '6')"))
    project.configure(steps=5, data={"path": "data.jsonl", "shuffle": False}, **SMALL)
    assert "submit --continue" in project.rollcall("run", status=1, patience_s=600)
    (failed,) = project.jobs()
    project.write("mine.py", REWARD.format(""))
    project.rollcall("run", "--continue", "--set", "cpu-ranks=2", "--set", "tp=2", patience_s=600)
    (job,) = project.jobs()
    folder = project.runs / job["id"]
    assert "Training from step 4" in (folder / "logs/job.log").read_text()
    assert project.steps(job["id"]) == [0, 1, 2, 3, 4] and "eval_first" not in job["summary"]
    project.rollcall("verify", str(folder))
    project.rollcall("report", "-o", str(project.root / "report"))
    for name in ("report.html", "report.md", "jobs.csv"):
        assert f"continued from step 3 of {failed['id']}" in (project.root / "report" / name).read_text()


def test_a_job_is_extended_branched_chained_and_evaluated(project):
    def run(*settings):
        project.rollcall("run", *(word for each in settings for word in ("--set", each)), patience_s=600)
        jobs = project.jobs()
        return [(job, RunFolder(project.runs / job["id"])) for job in jobs]

    def weights(folder):
        return (folder.export / "model.safetensors").read_bytes()

    held_out = SMALL["eval"] | {"interval": 1}
    project.configure(steps=3, keep_checkpoints=3, **SMALL | {"eval": held_out})
    ((short, _),) = run()
    ((longer, extended),) = run("steps=6")
    assert "Training from step 4" in (extended.logs / "job.log").read_text()
    assert best_step(extended.read_metrics()) in saved_steps(extended)

    (_, same), (_, slower) = run("steps=6", f"from={short['id']}@3", "lr=[0.01,0.0]")
    assert weights(same) == weights(extended) != weights(slower) == weights(RunFolder(project.runs / short["id"]))

    (evaluated, scored), (_, chained) = run(f"from={longer['id']}", "steps=[0,1]")
    score = longer["summary"]["eval_last"]
    assert evaluated["summary"]["eval_last"] == score == chained.read_metrics()[0]["eval_initial/reward_mean"]
    assert score != longer["summary"]["eval_first"] and not scored.export.exists()
    project.rollcall("verify", str(scored.root))
    project.rollcall("report", "-o", str(project.root / "report"))
    rows = csv.DictReader((project.root / "report/jobs.csv").read_text().splitlines())
    assert [float(row["eval_reward"]) for row in rows if row["id"] == evaluated["id"]] == pytest.approx([score])
