"""Each way in which a job could be started a second time, through the real commands."""

import json
import shutil

import pytest
from tests.support.sweeps import SLURM, is_running, wait_for

from rollcall.cluster.host import slurm


@pytest.fixture
def queued(site):
    site.configure(SLURM, jobs=2, script=["hold=1"])
    site.rollcall("submit")
    return site


def blind_squeue(site, calls):
    for number in range(calls):
        (site.slurm / f"empty-squeue-{len(site.calls('squeue')) + number + 1}").touch()


def test_one_empty_answer_queues_nothing(queued):
    blind_squeue(queued, 1)
    assert "Nothing to queue" in queued.rollcall("submit")


def test_queueing_a_lost_job_cancels_its_predecessor(queued):
    blind_squeue(queued, 20)
    assert "2 jobs to queue" in queued.rollcall("submit")
    assert [row.split("|")[2] for row in queued.queue()] == ["2_0", "2_1"]


def test_slurm_clusters_hides_no_job(queued, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    assert "Nothing to queue" in queued.rollcall("submit")


def test_a_second_cluster_leaves_the_jobs_alone_until_they_are_cancelled(queued, monkeypatch):
    monkeypatch.setenv("FAKE_CLUSTER", "other")
    assert "Nothing to queue" in queued.rollcall("submit")
    assert "on cluster test" in queued.rollcall("status")
    queued.rollcall("cancel")
    assert not queued.calls("scancel"), "the same ids are other jobs here"
    assert "2 jobs to queue" in queued.rollcall("retry")


def test_a_renamed_project_knows_its_queued_jobs(queued):
    queued.project.root = queued.project.root.rename(queued.project.root.with_name("renamed"))
    assert "Nothing to queue" in queued.rollcall("submit")


def test_a_damaged_ledger_and_our_advice_on_it_queue_nothing(queued):
    entry = queued.project.runs / ".state/ledger/00000001.json"
    entry.write_text(entry.read_text()[:40])
    output = queued.rollcall("status")
    assert "2 pending" in output and f"{entry} cannot be read" in output and "remove it" in output
    assert "Nothing to queue" in queued.rollcall("submit")
    entry.unlink()
    assert "Nothing to queue" in queued.rollcall("submit")
    shutil.rmtree(entry.parent)
    assert "Nothing to queue" in queued.rollcall("submit")


def test_the_ledger_has_the_releases_rows_and_knows_its_cluster_and_user(queued):
    entry = json.loads((queued.project.runs / ".state/ledger/00000001.json").read_text())
    assert (entry["version"], entry["cluster"], bool(entry["user"])) == (1, "test", True)
    assert {len(row) for row in entry["jobs"]} == {5}


@pytest.mark.parametrize("command", ["sbatch", "squeue"])
def test_a_command_that_hangs_is_given_up(queued, monkeypatch, command):
    queued.end(1, "NODE_FAIL")
    (queued.slurm / f"hang-{command}").touch()
    with monkeypatch.context() as impatient:
        impatient.setattr(slurm, "TIMEOUT_S", 1)
        assert f"{command} gave no answer in 1 s" in queued.rollcall("retry", status=1)
    (queued.slurm / f"hang-{command}").unlink()
    queued.rollcall("retry")
    assert sum("PENDING" in row for row in queued.queue()) == 2


@pytest.mark.slow
def test_a_running_job_that_slurm_forgets_is_not_queued_and_gives_way_to_a_second_start(queued):
    project, first = queued.project, queued.start_task(1)
    project.await_steps(1)
    blind_squeue(queued, 20)
    assert "Nothing to queue" in queued.rollcall("retry", project.jobs()[0]["id"])

    second = queued.start_task(1)  # as when Slurm requeues a job whose node it cannot reach
    wait_for(lambda: len(project.starts()) == 2, "the second start")
    assert not is_running(project.starts()[0]["pid"])
    assert (first.wait(100), second.wait(100), project.steps()) == (76, 0, [0, 1, 2])
