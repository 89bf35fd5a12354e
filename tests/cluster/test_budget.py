"""A runner's `gpu-hour-budget` holds over requeues."""

import json
import time

import pytest
from tests.support.sweeps import SLURM

from rollcall.cluster.node.charges import Charges
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.store import Store

pytestmark = pytest.mark.slow
HOUR = SLURM | {"time-limit-minutes": 60}


def charges(site):
    (path,) = site.project.runs.glob(".state/batches/*")
    return Charges(Store(site.project.runs), BatchFolder(path).read())


def test_a_job_whose_requeue_would_pass_the_budget_stops_and_a_retry_goes_on(site, monkeypatch):
    site.configure(HOUR | {"gpu-hour-budget": 2.5}, script=["stall"])
    site.rollcall("submit")
    statuses = []
    for _ in range(2):
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(time.time() + 300))
        statuses.append(site.start_task(1).wait(100))
    assert (statuses, len(site.calls("scontrol requeue"))) == ([0, 1], 1)
    output = site.rollcall("status", status=1)
    assert "could take 1.0 more GPU-hours. Its submission may take 2.5" in output and "used or queued 1.8" in output
    site.rollcall("retry")
    assert (site.start_task(2).wait(100), len(site.calls("scontrol requeue"))) == (0, 2)


def test_the_last_hours_go_to_one_job_and_unused_ones_come_back(site):
    site.configure(HOUR | {"gpu-hour-budget": 4}, jobs=3)
    site.rollcall("submit")
    first, second, third = (charges(site) for _ in range(3))
    for each in (first, second, third):
        assert each.begin({}, None) is None
    assert first.end(0, again=True) is None
    assert second.end(0, again=True).kind == "budget"
    assert third.end(3600, again=True) is None


@pytest.mark.parametrize(("used_s", "fits"), [(1200, True), (2400, False)])
def test_a_requeue_by_slurm_itself_is_booked_as_the_job_starts(site, used_s, fits):
    site.configure(HOUR | {"gpu-hour-budget": 1.5})
    site.rollcall("submit")
    killed, folder = charges(site), Store(site.project.runs).run("job")
    killed.begin({}, folder)
    for name, record in {"1": {}, "1.a": {"seconds": used_s}, "2": {}}.items():
        site.project.write(folder.logs / "attempts/claims" / name, json.dumps(record))
    assert (charges(site).begin(killed.fields, folder) is None) == fits


def test_agreeing_to_pass_the_budget_allows_what_was_shown_and_no_more(site):
    site.configure(HOUR | {"gpu-hour-budget": 1}, jobs=2)
    site.rollcall("submit", "--yes")
    (job := charges(site)).begin({}, None)
    assert "may take 2.0" in job.end(60, again=True).message
