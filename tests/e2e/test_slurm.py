"""The real command against a real two-node Slurm, with the scripted runner."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from tests.support.races import NEXT_STAGE, SCORED, race
from tests.support.sandbox import Sandbox
from tests.support.slurm import Slurm
from tests.support.sweeps import SLURM, SweepProject, gated, is_running, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.guest]
CLOSED = SLURM | {"partition": "closed"}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Sandbox() as sandbox:
        yield Slurm(sandbox, tmp_path_factory.mktemp("slurm"), array_size=3)


@pytest.fixture
def project(slurm, tmp_path):
    yield SweepProject(tmp_path / 'it\'s a "$(touch PWNED)" project', slurm.sandbox.prefix, slurm.environment)
    slurm.run("scancel", "--user=root")
    wait_for(lambda: not slurm.queue(), "an empty queue")
    assert not list(tmp_path.rglob("PWNED"))


def queued_job_ids(slurm, project):
    return [project.job_id(*row.split()) for row in slurm.queue("%j %K")]


def test_a_sweep_goes_out_as_arrays_over_two_nodes_and_cancel_ends_one_job_with_its_children(slurm, project):
    comment = 'it\'s "$(touch PWNED)" 100% #1'
    runner = SLURM | {"gres": "gpu:dummy", "sbatch": {"comment": comment}}
    project.configure(runner, jobs=5, script=["hold=1", "leave-child"]).rollcall("submit")
    assert sorted(Counter(slurm.queue("%F")).values()) == [2, 3]
    assert set(slurm.queue("%k")) == {comment}

    project.await_steps(4)
    jobs = project.jobs()
    assert Counter((job["state"], job["step"]) for job in jobs) == {("running", 1): 4, ("pending", 0): 1}
    assert all(job["time_left"] if job["state"] == "running" else job["reason"] for job in jobs)
    seen = [start["environment"] for start in project.starts()]
    places = sorted((each["SLURMD_NODENAME"], each["CUDA_VISIBLE_DEVICES"]) for each in seen)
    assert places == [("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")]
    assert {(each["SLURM_CPUS_PER_TASK"], each["SLURM_MEM_PER_NODE"]) for each in seen} == {("2", "1945")}

    cancelled = [job for job in jobs if job["state"] == "running"][1]
    project.rollcall("cancel", cancelled["id"])
    others = {job["slurm_id"] for job in jobs if job is not cancelled}
    wait_for(lambda: set(slurm.queue()) == others, "the cancelled job's end")
    (start,) = project.starts(cancelled["id"])
    assert not is_running(start["pid"], slurm.sandbox.proc)
    assert not is_running(start["child"], slurm.sandbox.proc)
    # Slurm and the supervisor both signal the runner, which may count one warning or two.
    assert re.search(r"warnings: \d", (project.runs / cancelled["id"] / "logs/job.log").read_text()), "it saves first"

    expected = ["cancelled" if job is cancelled else "succeeded" for job in jobs]
    assert [job["state"] for job in project.finish()] == expected
    assert len(project.starts()) == 5


def test_a_warning_a_preemption_and_a_node_failure_each_resume(slurm, project):
    project.configure(SLURM, jobs=3, steps=6, script=["hold=3"]).rollcall("submit")
    project.await_steps(9)
    nodes = dict(row.split() for row in slurm.queue("%i %N"))
    ((lonely, _),) = [(job, node) for job, node in nodes.items() if list(nodes.values()).count(node) == 1]
    warned, preempted = (job for job in nodes if job != lonely)
    slurm.run("scancel", "--signal=USR2", warned)
    slurm.run("scancel", "--signal=TERM", preempted)  # as at the start of a preemption's grace time
    slurm.run("scontrol", "update", f"NodeName={nodes[lonely]}", "State=DOWN", "Reason=test")
    slurm.run("scontrol", "update", f"NodeName={nodes[lonely]}", "State=RESUME")
    slurm.hurry(nodes)

    for job in project.jobs("--watch"):
        assert job["state"] == "succeeded"
        assert project.steps(job["id"]) == [0, 1, 2, 3, 4, 5]
        assert [start["environment"].get("SLURM_RESTART_COUNT") for start in project.starts(job["id"])] == [None, "1"]
    assert project.rollcall("logs").count("requeueing after 3 steps") == 2


def test_a_job_on_two_nodes_is_requeued_whole_and_ends_when_one_fails(slurm, project):
    project.configure(SLURM, multinode=True, gpus=4, script=["hold=1", "hold-again"]).rollcall("submit")
    wait_for(lambda: len(project.starts()) == 2 and project.steps(), "both nodes")
    seen = [(start["node"], start["address"], start["environment"]) for start in project.starts()]
    places = {(node, address, own["SLURMD_NODENAME"], own["CUDA_VISIBLE_DEVICES"]) for node, address, own in seen}
    assert places == {(0, "127.0.0.1", "n1", "0,1"), (1, "127.0.0.1", "n2", "0,1")}

    (job,) = slurm.queue()
    slurm.run("scancel", "--signal=USR2", job)
    slurm.hurry([job])
    wait_for(lambda: len(project.starts()) == 4, "both nodes again")
    slurm.run("sh", "-c", f"kill -KILL {[start['pid'] for start in project.starts() if start['node']][-1]}")
    wait_for(lambda: slurm.queue("%T", "--states=all", f"--jobs={job}") == ["FAILED"], "Slurm's verdict")
    assert "node 1 (localhost): The runner was killed by SIGKILL" in project.rollcall("status", status=1)
    assert not any(is_running(start["pid"], slurm.sandbox.proc) for start in project.starts())


@pytest.mark.parametrize("passing", [pytest.param(True, marks=pytest.mark.long), False])
def test_a_promotion_waits_in_slurm_and_leaves_the_queue_unless_its_gate_passes(slurm, project, passing):
    project.configure(SLURM, script=["hold=0"], scenarios=gated(passing)).rollcall("submit")
    wait_for(lambda: slurm.queue("%r").count("Dependency") == 2, "the judge and the promotion to be held")
    (project.runs / "go").touch()
    wait_for(lambda: not slurm.queue(), "an empty queue")
    promotion, *pregate = project.jobs()
    assert [job["state"] for job in pregate] == ["succeeded"] * 2
    assert (promotion["state"], len(project.starts())) == (("succeeded", 3) if passing else ("blocked", 2))
    assert passing or "The gate of pregate did not pass (fail)" in promotion["failure"]["message"]


@pytest.mark.long
def test_a_halving_its_next_stage_and_the_script_at_the_end_need_no_login_node(slurm, project):
    project.write("tell.sh", 'echo "$SLURM_JOB_NAME $ROLLCALL_SUMMARY" >>told')
    runner = SLURM | {"on-sweep-end": "tell.sh", "gpu-hour-budget": 3}
    scenarios = [race(rates=(0.1, 0.2, 0.3)), NEXT_STAGE]
    project.configure(runner, scenarios=scenarios, **SCORED | {"script": ["score", "hold=1"]}).rollcall("submit")
    project.await_steps(3)
    slow, *others = project.jobs()[:3]
    for job in others:
        project.write(f"runs/{job['id']}/go", "")
    wait_for(
        lambda: [row for row in slurm.queue("%i %b") if "gpu" in row] == [f"{slow['slurm_id']} gres/gpu:1"], "pauses"
    )
    assert {job["reason"] for job in project.jobs()[1:3]} == {"paused until the arms are ranked"}
    (project.runs / "go").touch()
    wait_for(lambda: not slurm.queue(), "an empty queue", patience_s=1500)
    *_, winner, stage = jobs = project.jobs()
    expected = [("outranked", 2), ("outranked", 4), ("succeeded", 6), ("succeeded", 1)]
    assert [(job["state"], job["step"]) for job in jobs] == expected
    assert project.starts(stage["id"])[0]["model"] == winner["id"]
    assert re.fullmatch(r"feed-\S+ 2 outranked, 2 succeeded\n", (project.root / "told").read_text())


@pytest.mark.long
def test_a_failed_job_fails_in_slurm_too(slurm, project):
    output = project.configure(SLURM, script=["fail=NCCL error: unhandled"]).rollcall("submit", "--wait", status=1)
    assert "failed (nccl)" in output
    job = f"--jobs={project.jobs()[0]['slurm_id']}"
    wait_for(lambda: slurm.queue("%T", "--states=all", job) == ["FAILED"], "Slurm's verdict")


@pytest.mark.long
def test_a_job_is_requeued_once_at_a_real_time_limit_of_two_minutes(slurm, project):
    project.configure(SLURM, time_limit=2, script=["hold=2"]).rollcall("submit")
    project.await_steps(2)
    slurm.hurry(slurm.queue())
    assert [job["state"] for job in project.jobs("--watch")] == ["succeeded"]
    assert (project.steps(), len(project.starts())) == ([0, 1, 2], 2)


@pytest.mark.long
def test_a_disk_that_fills_under_a_running_job_is_named_and_corrupts_nothing(slurm, project):
    project.runs.mkdir()
    slurm.run("mount", "-t", "tmpfs", "-o", "size=16m", "none", project.runs)
    project.configure(SLURM, script=["hold=2"]).rollcall("submit")
    project.runs = slurm.sandbox.proc.parent / project.runs.relative_to("/")  # the mount is the sandbox's own
    project.await_steps(2)
    with pytest.raises(OSError, match="No space left"):
        (project.runs / "filler").write_bytes(bytes(2**24))
    (job,) = project.finish()
    assert (job["state"], job["failure"]["kind"]) == ("lost", "disk")

    (project.runs / "filler").unlink()
    project.rollcall("retry", "--wait")
    assert project.steps() == [0, 1, 2]


@pytest.mark.long
def test_doctor_proposes_a_runner_that_works(project):
    proposed = json.loads(project.configure(SLURM).rollcall("doctor", "--json"))["runners"]["gpu"]
    assert (proposed["gres"], proposed["gpus-per-node"]) == ("gpu:dummy", 2)
    project.configure(proposed | {"launcher": "none"}).rollcall("run")


@pytest.mark.long
def test_slurms_refusal_is_shown(slurm, project):
    output = project.configure(SLURM | {"constraint": "nonesuch"}).rollcall("submit", status=1)
    assert "Invalid feature specification" in output
    assert project.states() == ["unsubmitted"]


@pytest.mark.long
def test_shells_that_submit_at_once_queue_each_job_once(slurm, project):
    project.configure(CLOSED, jobs=10)
    shells = [project.start("submit") for _ in range(3)]
    outputs = [shell.communicate(timeout=200)[0] for shell in shells]
    assert [shell.returncode for shell in shells] == [0] * 3, outputs
    assert sorted(queued_job_ids(slurm, project)) == sorted(job["id"] for job in project.jobs())


@pytest.mark.long
def test_fifty_killed_submits_lose_and_double_nothing(slurm, project):
    project.configure(CLOSED)
    script = Path(__file__).parents[1] / "support" / "killed_submit.py"
    output = slurm.sandbox.run(sys.executable, script, project.root, 50, env=project.environment)
    rounds = [json.loads(line) for line in output.splitlines()]
    assert sum(each["killed"] for each in rounds) == 50
    assert {each["status"] for each in rounds} == {0}
    queued = queued_job_ids(slurm, project)
    assert len(queued) == len(set(queued)) == 7 * 52
    assert set(project.states("*")) == {"pending"}

    survivor = project.jobs()[0]
    slurm.run("scontrol", "update", f"JobId={survivor['slurm_id']}", "Partition=gpu")
    assert project.jobs("--watch", survivor["id"])[0]["state"] == "succeeded"
