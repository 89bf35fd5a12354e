"""`from: SCENARIO`, against stand-ins for Slurm's commands."""

import json

import pytest
from tests.support.races import NEXT_STAGE, SCORED, race
from tests.support.sweeps import SLURM

pytestmark = pytest.mark.slow
ONE_JOB = {"name": "race", "steps": 2}


def jobs(site):
    return json.loads(site.rollcall("status", "--json", status=None))


def planned(site, *scenarios, **settings):
    site.configure(SLURM, scenarios=list(scenarios), **SCORED | settings)
    plan = json.loads(site.rollcall("plan", "--json", "--where", "name=next"))
    return plan[0]["id"]


def test_a_stage_waits_in_slurm_even_with_skip_gate_and_is_outdated_with_its_parent(site):
    site.project.write("first.jsonl", '{"prompt": "2 + 2", "answer": "4"}\n')
    site.project.write("teacher/config.json", "{}")
    site.project.write("teacher/notes.jsonl", "{}")
    first = ONE_JOB | {"data": {"path": "first.jsonl"}, "algorithm": "distill", "teacher": "./teacher", "eval": {}}
    site.configure(SLURM, scenarios=[NEXT_STAGE, first], **SCORED)
    site.rollcall("submit", "--skip-gate")
    assert "--dependency=afterany:1" in site.script(2) and "--dependency=afterok:2" in site.script(3)
    assert site.start_task(1).wait(100) == 0
    site.end(1)
    assert [site.start_task(number).wait(100) for number in (2, 3)] == [0, 0]
    stage, parent = jobs(site)
    assert site.project.starts(stage["id"])[0]["model"] == parent["id"] and stage["state"] == "succeeded"
    site.project.write("first.jsonl", '{"prompt": "2 + 3", "answer": "5"}\n')
    assert [(job["state"], job["reason"]) for job in jobs(site)] == [("outdated", "first.jsonl has changed")] * 2


def test_a_stage_without_a_model_is_blocked_and_a_retry_queues_both(site):
    site.configure(SLURM, scenarios=[NEXT_STAGE, ONE_JOB], **SCORED)
    assert "--skip-gate" not in site.rollcall("submit", "--where", "name=next", status=1)
    site.rollcall("submit")
    site.end(1, "NODE_FAIL")
    assert site.start_task(2).wait(100) == 1
    for number in (2, 3):
        site.end(number, "CANCELLED")
    assert "It begins with the model of race, and there is none" in site.rollcall("status", status=1)
    site.rollcall("retry")
    assert [job["state"] for job in jobs(site)] == ["pending"] * 2


def test_a_stages_id_follows_all_that_decides_its_parents_model(site):
    first = planned(site, race(), NEXT_STAGE)
    assert planned(site, NEXT_STAGE, race(rates=(0.4, 0.3, 0.2, 0.1))) == first
    others = [race(at=[2]), race(rates=(0.1, 0.2, 0.3)), race() | {"steps": 7}, ONE_JOB]
    assert len({first, *(planned(site, each, NEXT_STAGE) for each in others)}) == 5
