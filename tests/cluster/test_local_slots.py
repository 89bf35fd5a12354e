"""The order in which local batches get GPUs."""

import tempfile
import time

import pytest

from rollcall.cluster.submit.local_slots import Line, release
from rollcall.config.runner import Runner


@pytest.fixture
def line(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    submitted = iter(range(8, 100))  # The numbers gain a digit, which must not change their order.

    def join(gpus=1, devices="0,1", project="one", **runner):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
        fields = {"executor": "local", "launcher": "none", "gpus-per-node": 2} | runner
        return Line(tmp_path / project, Runner("here", fields), gpus, next(submitted))

    return join


@pytest.mark.parametrize("gpus", [0, 2])
def test_the_oldest_batch_goes_first_whichever_asks_first(line, gpus):
    running, *waiting = [line(gpus, **{"max-parallel": 1}) for _ in range(4)]
    held = running.take()
    assert not any(each.take() for each in waiting)
    while waiting:
        release(held[1])
        assert not any(each.take() for each in waiting[:0:-1])
        held = waiting[0].take()
        assert held
        waiting.pop(0).leave()
    release(held[1])


def test_small_jobs_do_not_starve_a_large_one(line):
    first, large, small = line(), line(2), line(project="other")
    _, held = first.take()
    assert not large.take() and not small.take()
    release(held)
    assert not small.take()
    devices, held = large.take()
    assert devices == ["0", "1"]
    release(held)


@pytest.mark.parametrize("limit", [{"max-parallel": 1}, {"devices": "0"}])
def test_a_batch_keeps_no_gpu_that_it_cannot_use(line, limit):
    first, second = line(**limit), line(project="one" if "devices" in limit else "other")
    _, held = first.take()
    assert not first.take()
    devices, also = second.take()
    assert devices == ["1"]
    release(held | also)


def test_a_batch_that_has_died_loses_its_turn(line, monkeypatch, tmp_path):
    first, dead, last = line(2), line(2), line(2)
    _, held = first.take()
    assert not dead.take()
    release(held)
    assert not last.take()
    later = time.time() + 4
    monkeypatch.setattr(time, "time", lambda: later)
    release(last.take()[1])
    assert not list(tmp_path.glob("*/*.*"))
