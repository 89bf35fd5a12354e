import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollcall.cluster.host.processes import user_name
from rollcall.cluster.state import lease
from rollcall.evidence.usage import attempts_of, gpu_hours_used
from rollcall.evidence.usage_sums import JobUse
from rollcall.spec import RunFolder
from rollcall.spec.meeting import Meeting


def attempt(folder, monkeypatch, seconds, ends=True, on_slurm=False):
    """Holds a real lease for that long, by a clock that is put forward."""
    taken = lease.Lease.take(folder, lambda: True, on_slurm)
    Meeting(folder, taken.name).post("begun")
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda now=time.monotonic: now() + seconds)
        taken.release() if ends else taken._beat()
    return taken


def test_every_attempt_counts_whether_it_ended_or_was_killed(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    monkeypatch.setenv("SLURM_JOB_START_TIME", str(int(time.time()) - 900))
    attempt(folder, monkeypatch, 3600)  # a local job inside an allocation is not charged for that
    attempt(folder, monkeypatch, 1800, ends=False)
    attempt(folder, monkeypatch, 900, on_slurm=True)
    for path in tmp_path.rglob("*"):  # as a copy does
        os.utime(path)
    assert [round(each.seconds, -2) for each in attempts_of(folder)] == [3600, 1800, 1800]
    assert {each.user for each in attempts_of(folder)} == {user_name()}
    assert gpu_hours_used(folder, 8) == pytest.approx(16, abs=0.1)


def test_a_heartbeat_that_could_not_be_written_counts_by_its_date_and_revives_no_claim(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    taken = attempt(folder, monkeypatch, 0, ends=False)
    beat = tmp_path / "logs/attempts/claims" / taken.name
    beat.write_text("")
    os.utime(beat, (time.time() + 600,) * 2)
    assert round(attempts_of(folder)[0].seconds, -2) == 600
    beat.unlink()
    taken._beat()
    assert not taken.is_held()


def test_the_releases_attempts_are_read_from_its_log(tmp_path, monkeypatch):
    assert attempts_of(RunFolder(Path(__file__).parents[1] / "formats/0.1/runs/38e072e1a543"))[0].seconds == 16
    folder = RunFolder(tmp_path)
    for name in ("first", "killed"):
        Meeting(folder, name).post("begun")
    long = ["23:00:00 rollcall: starting on a", "04:01:00 step 1", "20:00:00 step 2", "05:59:00 step 3"]
    killed = ["02:00:00 rollcall: starting on b", "07:00:00 step 4", "06:59:59 a late rank", "07:30:00 step 5"]
    lines = [*long, "01:00:00 rollcall: requeueing after 3 steps", *killed, "09:00:00 rollcall: starting on c"]
    (folder.logs / "job.log").write_text("\n".join(lines))
    attempt(folder, monkeypatch, 7200)
    assert [round(each.seconds / 3600, 1) for each in attempts_of(folder)] == [26, 0.5, 2]


def test_a_linked_file_takes_its_room_once(tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("run/a", "model"):
        (tmp_path / name).write_bytes(os.urandom(2**20))
    (tmp_path / "run/b").hardlink_to(tmp_path / "run/a")
    (tmp_path / "run/c").symlink_to(tmp_path)
    assert (
        round(JobUse(RunFolder(tmp_path / "run"), SimpleNamespace(key="", gpus=1)).figures["disk_bytes"] / 2**20) == 1
    )
