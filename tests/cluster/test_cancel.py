"""`cancel` where scancel or the disk fails."""

import errno
import json

import pytest
from tests.support.sweeps import LOCAL, SLURM, is_running

from rollcall.cli.main import main
from rollcall.cluster.host import records, slurm
from rollcall.cluster.submit import cancelling

pytestmark = pytest.mark.slow


def states(site):
    return [job["state"] for job in json.loads(site.rollcall("status", "--json", status=None))]


def break_disk(monkeypatch, number=errno.ENOSPC):
    def fail(path, text):
        raise OSError(number, "the disk says no")

    monkeypatch.setattr(records, "create_atomically", fail)


@pytest.mark.parametrize("options", [(), ("--now",)])
def test_what_scancel_refuses_is_not_called_stopped(site, options):
    site.configure(SLURM, jobs=2, scenarios=[{}, {"name": "large", "gpus": 2}])
    site.rollcall("submit")
    (site.slurm / "refuse-scancel-1").touch()
    output = site.rollcall("cancel", *options, status=1)
    assert "Cancelled 2 jobs." in output
    assert "2 jobs not stopped: scancel failed: scancel: error: refused for the test. Cancel again." in output
    assert sorted(states(site)) == ["cancelled"] * 2 + ["pending"] * 2
    assert "Cancelled 2 jobs." in site.rollcall("cancel", *options)
    assert (site.queue(), states(site)) == ([], ["cancelled"] * 4)


def test_an_scancel_that_exits_well_and_does_nothing_is_found_out(site, monkeypatch):
    site.configure(SLURM)
    site.rollcall("submit")
    monkeypatch.setattr(slurm, "cancel", lambda *_: None)
    output = site.rollcall("cancel", "--now", status=1)
    assert ("1 job not stopped: scancel left it in the queue" in output, "Cancelled" in output) == (True, False)


def test_a_job_that_slurm_is_still_cleaning_up_is_stopped(site, monkeypatch):
    site.configure(SLURM)
    site.rollcall("submit")
    queue = site.slurm / "queue"
    monkeypatch.setattr(
        slurm, "cancel", lambda *_: queue.write_text(queue.read_text().replace("PENDING", "COMPLETING"))
    )
    assert "Cancelled 1 job." in site.rollcall("cancel", "--now")


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EDQUOT])
def test_without_a_disk_the_jobs_and_their_feeder_leave_the_queue(site, monkeypatch, number):
    site.configure(SLURM | {"max-submit": 3}, jobs=4)
    site.rollcall("submit")
    break_disk(monkeypatch, number)
    output = site.rollcall("cancel")
    assert "could not be recorded (the disk says no)" in output
    assert ("Cancelled 4 jobs." in output, site.queue()) == (True, [])


def test_without_a_disk_another_clusters_job_is_not_called_stopped(site, monkeypatch):
    site.configure(SLURM)
    site.rollcall("submit")
    break_disk(monkeypatch)
    monkeypatch.setenv("FAKE_CLUSTER", "other")
    monkeypatch.setattr(cancelling, "STOPPING_S", 0)
    assert "1 job not stopped: only a file in the runs folder" in site.rollcall("cancel", status=1)


def test_without_a_disk_local_jobs_end_and_their_queue_starts_no_more(project, monkeypatch, capsys):
    project.configure(LOCAL, jobs=2, script=["hold=1"]).rollcall("submit")
    project.await_steps(1)
    break_disk(monkeypatch)
    assert main(["-C", str(project.root), "cancel"]) == 0
    assert "Cancelled 2 jobs." in capsys.readouterr().out
    (start,) = project.starts()
    assert not is_running(start["pid"])
