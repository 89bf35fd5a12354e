"""Going on from earlier jobs, with the real commands and the real trainer."""

import json

import pytest
from tests.support.models import tiny_model
from tests.support.sweeps import SweepProject

pytestmark = [pytest.mark.slow, pytest.mark.long]
SMALL = {"rollout": {"engine": "embedded"}, "reward": "mine:letters", "prompts_per_step": 2, "samples_per_prompt": 4}
SMALL |= {"max_response_len": 6, "lr": 0.01, "eval": {"data": {"path": "held-out.jsonl"}}}
REWARD = "def letters(completion, answer):\n    return sum('a' <= c <= 'z' for c in completion) / 6{}\n"


@pytest.fixture
def project(tmp_path):
    project = SweepProject(tmp_path / "project", scripted=False)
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
