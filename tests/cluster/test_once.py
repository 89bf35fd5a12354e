import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollcall.cluster.host import once
from rollcall.cluster.host.processes import this_process
from rollcall.cluster.host.records import create_record


def race(target, finish):
    """Eight builders; the first to build goes on only once the other seven are waiting for it."""
    builds, waiting = [], set()

    def build(partial):
        builds.append(partial)
        while len(waiting) < 7:
            time.sleep(0.01)
        finish(partial)

    def pause():
        waiting.add(threading.get_ident())
        time.sleep(0.01)

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(once.build_once, target, build, pause) for _ in range(8)]
    return builds, [future.exception() for future in futures]


def test_eight_at_once_build_once(tmp_path):
    builds, errors = race(tmp_path / "image", lambda partial: partial.write_text("whole"))
    assert (len(builds), errors) == (1, [None] * 8)
    assert (tmp_path / "image").read_text() == "whole"


def test_those_who_waited_share_a_failure_and_the_next_tries_again(tmp_path):
    def fail(partial):
        partial.write_text("half")
        raise once.BuildFailed("disk full")

    builds, errors = race(tmp_path / "image", fail)
    assert (len(builds), [str(error) for error in errors]) == (1, ["disk full"] * 8)
    assert [path.name for path in tmp_path.iterdir()] == [".image.turns"]
    once.build_once(tmp_path / "image", lambda partial: partial.write_text("whole"), pytest.fail)
    assert (tmp_path / "image").read_text() == "whole"


@pytest.mark.parametrize("holder", [{"birth": "long ago"}, {"host": "a node that went down"}])
def test_a_dead_builder_blocks_nobody_and_its_partial_file_goes(tmp_path, monkeypatch, holder):
    monkeypatch.setattr(once, "SILENCE_S", 0.05 if "host" in holder else 1e9)
    (tmp_path / ".image.turns").mkdir()
    create_record(tmp_path / ".image.turns/1", {"holder": this_process() | holder})
    (tmp_path / ".image.dead.partial").write_text("half")
    once.build_once(tmp_path / "image", lambda partial: partial.write_text("whole"), lambda: time.sleep(0.01))
    assert (tmp_path / "image").read_text() == "whole"
    assert not list(tmp_path.glob("*.partial"))
