"""The supervisors of a job on two nodes, started as srun would start them, with the scripted runner."""

import os
import signal

import pytest
from tests.support.sweeps import SLURM, is_running, wait_for

pytestmark = pytest.mark.slow


def start(site, runner=SLURM, before=""):
    site.configure(runner, multinode=True, gpus=4, script=["hold=1", "save-for=1.2"])
    site.rollcall("submit")
    tasks = [site.start_task(1, node, before=before) for node in (1, 0)][::-1]
    wait_for(lambda: len(site.project.starts()) == 2 and site.project.steps(), "both nodes")
    return tasks, {start["node"]: start["pid"] for start in site.project.starts()}


def statuses(tasks):
    return [task.wait(100) for task in tasks]


def test_each_node_gets_its_share_and_the_first_ends_the_job(site):
    tasks, runners = start(site)
    assert all(option in site.script(1) for option in ("--nodes=2\n", "--gres=gpu:2\n", "--kill-on-bad-exit=1"))
    (site.project.runs / "go").touch()
    assert statuses(tasks) == [0, 0]
    assert not is_running(runners[1])
    assert site.project.states() == ["succeeded"]
    assert "as node 1" in site.rollcall("logs", "--node", "1")
    assert "they have no node 2" in site.rollcall("logs", "--node", "2")


@pytest.mark.parametrize("node", [0, 1])
def test_a_runner_that_dies_on_either_node_ends_both_and_is_named(site, node):
    tasks, runners = start(site)
    os.kill(runners[node], signal.SIGKILL)
    assert statuses(tasks) == [1, 0]
    assert not any(map(is_running, runners.values()))
    output = site.rollcall("status", status=1)
    assert "failed (host-memory)" in output
    assert ("node 1 (" in output) == bool(node)


def test_a_failure_while_a_node_is_silent_is_the_nodes_and_is_requeued(site):
    tasks, runners = start(site, before="import rollcall.cluster.node.follower as f; f.LEAVING_S = 1")
    tasks[1].kill()
    os.kill(runners[0], signal.SIGABRT)  # as NCCL's watchdog does when a peer has gone
    assert tasks[0].wait(100) == 0
    assert site.calls("scontrol")[-1] == "scontrol requeue 1_0"
    assert "Node 1 of the job stopped answering" in site.rollcall("logs")


def test_a_warning_reaches_a_running_job_once_and_requeues_it_whole(site):
    tasks, runners = start(site, before="import rollcall.cluster.node.supervisor as s; s._ASK_AGAIN_S = 0")
    tasks[0].send_signal(signal.SIGUSR2)
    assert statuses(tasks) == [0, 0]
    assert not any(map(is_running, runners.values()))
    assert site.calls("scontrol").count("scontrol requeue 1_0") == 1
    assert "warnings: 1\n" in site.rollcall("logs")


def test_a_stall_ends_both_nodes(site):
    quick = "import rollcall.cluster.node.stalls as stalls; stalls._ANSWER_S = 0"
    tasks, runners = start(site, SLURM | {"stall-minutes": 0.05}, before=quick)
    assert statuses(tasks) == [1, 0]
    assert not any(map(is_running, runners.values()))
    output = site.rollcall("status", status=1)
    assert all(words in output for words in ("failed (stall)", "2 (node 1), 3 (node 1): no answer", "stall-minutes"))


def test_a_cancelled_job_saves_before_either_node_leaves(site):
    tasks, _ = start(site)
    queue = site.slurm / "queue"
    queue.write_text(queue.read_text().replace("PENDING", "RUNNING"))
    cancel = site.project.start("cancel")
    assert statuses(tasks) == [128 + signal.SIGTERM, 0]
    queue.write_text("")
    assert "Waiting for 1 job to save" in cancel.communicate(timeout=100)[0]
    assert "warnings: 1\n" in site.rollcall("logs")
    assert site.project.states() == ["cancelled"]
