import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from tests.support.sweeps import SLURM

from rollcall.cluster.host.records import create_record, read_record
from rollcall.cluster.host.tails import LineReader, last_metrics
from rollcall.cluster.node.task import run_slurm_job
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.spec import UserError


def test_exactly_one_creator_wins(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: create_record(tmp_path / "r", {"by": number}), range(8)))
    assert won.count(True) == 1
    assert read_record(tmp_path / "r") == {"by": won.index(True)}
    assert [path.name for path in tmp_path.iterdir()] == ["r"]


@pytest.mark.parametrize(("text", "complaint"), [('{"version": 99}', "newer"), ("{", "cannot be"), ("[]", "cannot be")])
def test_a_record_that_is_not_ours_is_named(tmp_path, text, complaint):
    (tmp_path / "r").write_text(text)
    with pytest.raises(UserError, match=f"{tmp_path}/r: .*{complaint}"):
        read_record(tmp_path / "r")


def test_a_job_of_a_voided_batch_does_nothing(tmp_path, monkeypatch):
    folder = BatchFolder(tmp_path / ".state/batches/b")
    folder.path.mkdir(parents=True)
    assert folder.void()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    run_slurm_job(str(folder.path))
    assert not folder.confirm("7")
    assert [path.name for path in tmp_path.iterdir()] == [".state"]


@pytest.mark.parametrize("writes_left", range(4))
def test_a_disk_that_fills_during_submit_loses_and_doubles_nothing(site, monkeypatch, writes_left):
    site.configure(SLURM, jobs=3)
    budget = iter(range(writes_left))

    def fsync(descriptor):
        if next(budget, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        assert "No space left" in site.rollcall("submit", status=1)
    site.rollcall("submit")
    assert len(site.queue()) == 3


def test_a_follower_gives_whole_lines_once_and_survives_a_rewrite(tmp_path):
    path = tmp_path / "metrics.jsonl"
    follower = LineReader(path)
    assert follower.new_lines() == []
    path.write_text('{"step": 0}\n{"step": 1}\n{"st')
    assert follower.new_lines() == ['{"step": 0}', '{"step": 1}']
    assert follower.new_lines() == []
    assert last_metrics(path) == {"step": 1}
    path.write_text('{"step": 0}\n{"step": 1, "again": true}\n')
    assert follower.new_lines()[-1] == '{"step": 1, "again": true}'
