"""What `status` and its kin select, and how they show a sick job."""

import json

import pytest
from tests.support.runs import step_rows, write_lines
from tests.support.sick_runs import ailing
from tests.support.sweeps import SLURM

from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.spec import JobResult

pytestmark = pytest.mark.slow


def selected(site, *targets):
    return [job["label"] for job in json.loads(site.rollcall("status", "--json", *targets, status=None))]


@pytest.fixture
def sweep(site):
    """Of its four jobs, the first has failed, the second has succeeded without learning, and the others wait."""
    site.configure(SLURM, steps=30, search_space=[{"lr": [0.1, 0.3], "seed": [0, 1]}])
    site.rollcall("submit")
    ledger = Ledger(store := Store(site.project.runs))
    outcomes = {"failed": step_rows(3), "succeeded": ailing("no-updates", 30, first=9)}
    for job_id, (state, rows) in zip(ledger.jobs, outcomes.items(), strict=False):
        folder, (claim, index) = store.run(job_id), ledger.claims[job_id]
        write_lines(folder.metrics, rows)
        claim.folder.read().specs[index].write(folder.spec)
        JobResult(state).write(folder.result)
        failure = ["other", "It broke.", [], ""] if state == "failed" else None
        ended = {"state": state, "step": len(rows), "reward": 0.5, "slurm_id": "1_0", "failure": failure}
        (folder.root / "attempt.json").write_text(json.dumps({"version": 1, "batch": claim.folder.name} | ended))
    return site


def test_states_symptoms_and_settings_select_jobs(sweep):
    assert selected(sweep, "failed") == ["seed=0 lr=0.1"]
    assert selected(sweep, "sick") == selected(sweep, "no-updates") == ["seed=1 lr=0.1"]
    assert selected(sweep, "lr=3e-1") == selected(sweep, "sweep-1", "pending") == ["seed=0 lr=0.3", "seed=1 lr=0.3"]
    assert selected(sweep, "failed", "pending", "seed=0") == ["seed=0 lr=0.1", "seed=0 lr=0.3"]
    assert selected(sweep, "lr=0.1", "lr=0.3", "seed=1") == selected(sweep, "lr=0.1,0.3", "seed=1")
    assert len(selected(sweep, "data.path=data.jsonl", "model=./model", "runner=site")) == 4
    assert selected(sweep, "replies-cut") == []
    assert sweep.rollcall("status", "failed", "lr=0.3") == "No job of sweep-1 lr=0.3 is failed.\n"
    assert "The values of `lr` are `0.1`, `0.3`" in sweep.rollcall("status", "lr=0.2", status=1)
    assert "Did you mean `seed`" in sweep.rollcall("status", "sed=1", status=1)

    assert "No job of sweep-1 is running" in sweep.rollcall("cancel", "running", status=1)
    sweep.rollcall("cancel", "--now", "lr=0.3", "seed=1")
    assert selected(sweep, "cancelled") == ["seed=1 lr=0.3"]


def test_status_and_the_report_name_a_symptom_alike(sweep):
    table, section = sweep.rollcall("status", status=1).split("Symptoms:\n")
    assert ["no-updates from step 9" in line for line in table.splitlines()[1:5]] == [False, True, False, False]
    line = section.splitlines()[0].strip()
    assert line.endswith("seed=1 lr=0.1: no-updates from step 9: the reward gave no gradient in 22 steps in a row")
    assert line in sweep.rollcall("report", "sick").splitlines()
    (reported,) = json.loads((sweep.project.runs / "reports/sweep-1+sick/report.json").read_text())["jobs"]
    assert reported["symptoms"] == json.loads(sweep.rollcall("status", "--json", "sick"))[0]["symptoms"]
