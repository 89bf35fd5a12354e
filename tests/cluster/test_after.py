"""A promotion and its gate: on this machine, and against stand-ins for Slurm's commands."""

import json
import re

import pytest
from tests.support.sweeps import LOCAL, SLURM, gated

pytestmark = pytest.mark.slow


def options(site, number):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", site.script(number), re.M))


def run_the_pregate(site):
    assert [site.start_task(1, index=index).wait(100) for index in (0, 1)] == [0, 0]
    site.end(1)


def provenance(project, job):
    return json.loads((project.runs / job["id"] / "spec.json").read_text())["provenance"]


def test_a_local_promotion_waits_for_its_gate_and_keeps_the_verdict(project):
    project.configure(LOCAL | {"max-parallel": 3}, script=["hold=1"], scenarios=gated(passing=True))
    project.rollcall("submit")
    project.await_steps(2)
    assert [job["reason"] for job in project.jobs() if job["state"] == "pending"] == ["waiting for pregate"]
    promotion, *pregate = project.finish()
    after = provenance(project, promotion)["after"]
    assert (promotion["state"], after["verdict"]) == ("succeeded", "pass")
    assert after["jobs"] == [job["id"] for job in pregate]
    assert "The gate of pregate says pass" in project.rollcall("run")


def test_a_failed_gate_blocks_the_promotion_until_it_is_skipped(project):
    project.configure(scenarios=gated(passing=False))
    output = project.rollcall("run", status=1)
    assert "The gate of pregate did not pass (fail): rollout/reward_mean at least 0.6: lowest 0.5" in output
    assert project.states() == ["blocked", "succeeded", "succeeded"]
    assert "The gate says fail" in project.rollcall("submit", status=1)
    assert "The gate of pregate says fail" in project.rollcall("run", "--where", "name=pregate", status=1)
    assert len(project.starts()) == 2

    project.rollcall("run", "--skip-gate", "--where", "name=promotion")
    assert "The gate of pregate says fail" in project.rollcall("run", "--skip-gate", status=1)
    promotion = project.jobs()[0]
    assert promotion["state"] == "succeeded"
    assert provenance(project, promotion)["after"]["verdict"] == "skipped"
    assert f"(gate skipped by {promotion['gate_skipped_by']})" in project.rollcall("status")


def test_a_chain_without_gates_stops_at_a_failed_job_and_goes_on_after_a_retry(project):
    chain = [{"name": "c", "after": "b"}, {"name": "b", "after": "a"}, {"name": "a"}]
    output = project.configure(script=["fail=It broke"], scenarios=chain).rollcall("run", status=1)
    assert "1 of its 1 jobs failed" in output
    assert project.states() == ["blocked", "blocked", "failed"]
    for job in project.jobs():
        project.write(f"runs/{job['id']}/go", "")
    project.rollcall("retry", "--wait")
    starts = [project.starts(job["id"])[-1]["time"] for job in project.jobs()]
    assert starts == sorted(starts, reverse=True)


def test_slurm_holds_a_promotion_for_a_small_job_that_judges(site):
    site.configure(SLURM | {"partition": "gpu", "account": "lab"}, scenarios=gated(passing=True))
    site.rollcall("submit")
    judge, promotion = options(site, 2), options(site, 3)
    assert judge.items() >= {"dependency": "afterany:1", "partition": "gpu", "account": "lab"}.items()
    assert "gres" not in judge
    assert (promotion["dependency"], promotion["kill-on-invalid-dep"]) == ("afterok:2", "yes")

    assert site.start_task(3).wait(100) == 1, "a promotion whose dependency was lifted by hand"
    assert site.start_task(2).wait(100) == 1, "a judge that starts before the gate's jobs have ended"
    assert site.calls("scontrol")[-1] == "scontrol requeue 2_0"
    run_the_pregate(site)
    assert [site.start_task(number).wait(100) for number in (2, 3)] == [0, 0]
    assert site.project.states() == ["succeeded"] * 3


def test_a_promotion_submitted_alone_finds_all_of_its_gates_jobs(site):
    site.configure(SLURM, scenarios=gated(passing=True))
    assert "no result from 2 of its 2 jobs" in site.rollcall("submit", "--where", "name=promotion", status=1)
    site.rollcall("submit", "--where", "name=pregate")
    site.rollcall("submit", "--where", "name=promotion")
    assert options(site, 2)["dependency"] == "afterany:1"

    site.rollcall("cancel")
    assert len(site.queue()) == 2, "the judge goes with its promotion"
    run_the_pregate(site)
    site.rollcall("submit", "--where", "name=promotion")
    assert "dependency" not in options(site, 4)


def test_a_judge_that_dies_is_named(site):
    site.configure(SLURM, scenarios=gated(passing=True))
    site.rollcall("submit")
    next(site.project.runs.glob(".state/batches/*/gate")).joinpath("0.log").write_text("DUE TO NODE FAILURE")
    site.end(3, "CANCELLED")
    assert "the gate of pregate ended without a verdict" in site.rollcall("status", status=1)


def test_the_judge_takes_a_gpu_where_the_site_insists(site):
    site.configure(SLURM, scenarios=gated(passing=True))
    (site.slurm / "refuse-sbatch-2").touch()
    site.rollcall("submit")
    assert (options(site, 3)["gres"], options(site, 4)["dependency"]) == ("gpu:1", "afterok:3")
