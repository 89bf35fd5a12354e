import json
import os

import pytest
from tests.support.sweeps import SLURM

import rollcall
from rollcall.api import submitting


@pytest.fixture
def site(site, monkeypatch):
    monkeypatch.setattr(submitting, "refusals", lambda *_: [])  # it starts a process
    return site


def listed(site):
    return [(each["id"], each["names"], each["states"]) for each in json.loads(site.rollcall("sweeps", "--json"))]


@pytest.mark.slow
def test_a_name_selects_its_sweep_and_moves_when_it_is_given_again(site):
    assert "Nothing has been submitted" in site.rollcall("sweeps")
    site.configure(SLURM, jobs=2)
    assert "sweep-1 is named lr-search.\n" in site.rollcall("submit", "--offline", "--name", "lr-search")
    site.rollcall("submit", "--offline", "--set", "seed=7")
    site.rollcall("submit", "--offline", "--set", "seed=7", "--name", "v1.2")  # which only names it
    site.rollcall("cancel", "lr-search")
    assert listed(site) == [("sweep-1", ["lr-search"], {"cancelled": 2}), ("sweep-2", ["v1.2"], {"pending": 1})]
    assert "lr-search" in site.rollcall("sweeps").splitlines()[1]
    assert "2 cancelled" in site.rollcall("status", "lr-search")

    project = rollcall.load(site.project.root)
    sweep = project.submit(overrides={"seed": 8}, name="lr-search", offline=True)
    assert f"{sweep.name} is named lr-search. That name no longer selects sweep-1." in sweep.notes
    assert [result.id for result in project.results("lr-search")] == sweep.jobs
    assert [each.names for each in project.sweeps(last=2)] == [["v1.2"], ["lr-search"]]


@pytest.mark.slow
def test_your_name_wins_over_a_teammates_and_none_outlives_its_sweep(site):
    site.configure(SLURM)
    site.rollcall("submit", "--offline", "--name", "base")
    names = site.project.runs / ".state/names"
    (names / f"{os.getuid()}-base.json").rename(names / f"{os.getuid() + 1}-base.json")
    project = rollcall.load(site.project.root)
    assert project.results("base")[0].settings["seed"] == 0
    project.submit(overrides={"seed": 5}, name="base", offline=True)
    assert project.results("base")[0].settings["seed"] == 5
    (site.project.runs / ".state/ledger/00000002.json").unlink()
    assert project.submit(overrides={"seed": 6}, offline=True).name == "sweep-2"
    assert project.results("base")[0].settings["seed"] == 0


@pytest.mark.parametrize(
    "name", ["", "a b", "../x", "lr=1", "*", "sweep-4", "failed", "0123456789ab", "tiny-bf16-site-vllm"]
)
def test_a_name_that_means_something_else_is_refused_before_the_queue(site, name):
    site.configure(SLURM)
    assert "cannot name a sweep" in site.rollcall("submit", "--offline", "--name", name, status=1)
    assert not listed(site)
