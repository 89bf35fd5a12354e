"""`cancel` by settings, after which an arm stays cancelled until it is asked for."""

import json

import pytest
from tests.support.sweeps import SLURM

pytestmark = pytest.mark.slow
ARMS = [{"search-space": [{"lr": [0.1, 0.2], "seed": [0, 1]}]}]


def states(site):
    return [job["state"] for job in json.loads(site.rollcall("status", "--json"))]


@pytest.mark.parametrize("asking", [["retry", "lr=0.1"], ["retry", "cancelled"], ["submit", "--where", "lr=0.1"]])
def test_an_arm_stays_cancelled_until_it_is_asked_for(site, asking):
    site.configure(SLURM, scenarios=ARMS)
    site.rollcall("submit")
    assert "Cancelled 2 jobs.\n`rollcall retry lr=0.1` resumes" in site.rollcall("cancel", "lr=0.1")
    for command in (["submit", "--rerun-failed"], ["retry"]):
        assert "2 jobs cancelled by id or settings will stay so" in site.rollcall(*command)
    assert states(site) == ["cancelled"] * 2 + ["pending"] * 2
    site.rollcall("cancel")
    assert "2 jobs to queue" in site.rollcall("submit"), "a whole sweep is only interrupted"
    assert "2 jobs to queue" in site.rollcall(*asking)
    assert len(site.queue()) == 4


def test_it_stays_cancelled_when_an_edit_gives_its_jobs_new_ids(site):
    site.configure(SLURM, scenarios=ARMS)
    site.rollcall("submit")
    site.rollcall("cancel", "lr=0.1")
    site.configure(SLURM, scenarios=ARMS, steps=9)
    assert "2 jobs to queue" in site.rollcall("submit")
    assert states(site) == ["cancelled"] * 2 + ["pending"] * 2
    assert "2 jobs to queue" in site.rollcall("submit", "--where", "lr=0.1")
