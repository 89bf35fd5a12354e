"""`halving` and a next stage, with the real commands and the real trainer."""

import json

import pytest
from tests.e2e.test_lineage import SMALL, project  # noqa: F401
from tests.support.sweeps import LOCAL

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_the_arm_that_learns_wins_and_ends_as_an_unbroken_run_does(project):  # noqa: F811
    race = {"name": "race", "halving": {"at": [6]}, "search-space": [{"lr": [0.0, 0.03]}]}
    scenarios = [race, {"name": "score", "from": "race", "steps": 0}, {"name": "unbroken", "lr": 0.03}]
    project.configure(LOCAL, scenarios=scenarios, steps=7, save_interval=0, **SMALL)
    project.rollcall("run", patience_s=900)
    loser, winner, score, unbroken = project.jobs()
    assert (loser["state"], loser["step"], winner["reason"][:6]) == ("outranked", 6, "winner")
    assert "Training from step 7" in (project.runs / winner["id"] / "logs/job.log").read_text()
    weights = {
        (project.runs / job["id"] / "checkpoints/hf/model.safetensors").read_bytes() for job in (winner, unbroken)
    }
    assert len(weights) == 1
    assert score["summary"]["eval_last"] == winner["summary"]["eval_last"] > winner["summary"]["eval_first"]
    assert json.loads((project.runs / score["id"] / "manifest.json").read_text())["lineage"][0]["job"] == winner["id"]
    project.rollcall("report", "-o", str(project.root / "report"))
    assert "1 of 2 arms stopped early, which saved 1 of 14 steps" in (project.root / "report/report.md").read_text()
