import csv
import json
import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.support.sweeps import SLURM

from rollcall.api import submitting
from rollcall.cluster.state import lease
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.config.users import user_name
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
    Meeting(folder, "of a node whose first node never claimed the job").post("over")
    assert len(attempts_of(folder)) == 3


def test_a_linked_file_takes_its_room_once(tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("run/a", "model"):
        (tmp_path / name).write_bytes(os.urandom(2**20))
    (tmp_path / "run/b").hardlink_to(tmp_path / "run/a")
    (tmp_path / "run/c").symlink_to(tmp_path)
    assert (
        round(JobUse(RunFolder(tmp_path / "run"), SimpleNamespace(key="", gpus=1)).figures["disk_bytes"] / 2**20) == 1
    )


@pytest.mark.slow
def test_sweeps_entries_users_and_the_report_add_up_the_same_attempts(site, monkeypatch):
    monkeypatch.setattr(submitting, "refusals", lambda *_: [])
    site.configure(SLURM, jobs=2, gpus=2)
    site.rollcall("submit", "--offline", "--where", "seed=0", "--name", "pilot")
    site.rollcall("submit", "--offline")
    ledger = Ledger(Store(site.project.runs))
    first, second = folders = [ledger.store.run(job_id) for job_id in ledger.jobs]
    for folder in folders:
        attempt(folder, monkeypatch, 3600)
        StoredSpecs(ledger).get(folder.root.name).write(folder.spec)
    monkeypatch.setattr(lease, "user_name", lambda: "=teammate")
    attempt(first, monkeypatch, 1800, ends=False)
    (first.root / "large").write_bytes(os.urandom(2**22))
    (second.root / "large").hardlink_to(first.root / "large")

    def table(name, *targets):
        rows = json.loads(site.rollcall("usage", "--json", *targets))[name]
        return [(row["name"], round(row["gpu_hours"], 1), round(row["disk_bytes"] / 2**22)) for row in rows]

    assert table("sweeps") == [("sweep-1", 3, 1), ("sweep-2", 5, 1)]
    assert table("entries") == [("tiny-bf16-site-vllm", 5, 1)]
    assert table("users") == [(user_name(), 4, 1), ("=teammate", 1, 0)]
    assert table("sweeps", "pilot") == [("sweep-1", 3, 1)] and table("jobs", "pilot") == [(first.root.name, 3, 1)]
    assert re.search(r"2 jobs: 5\.0\d GPU-hours in 3 attempts, 4\.\d MiB of disk", site.rollcall("usage"))

    site.rollcall("report", "pilot")
    report = site.project.runs / "reports/pilot"
    (row,) = csv.DictReader((report / "jobs.csv").read_text().splitlines())
    assert (round(float(row["gpu_hours"]), 1), round(int(row["disk_bytes"]) / 2**22)) == (3, 1)
    assert row["user"] == f"{user_name()} =teammate"
    for name in ("report.md", "report.html"):
        assert re.search(r"Used: 3\.0\d GPU-hours in 2 attempts(.|\n)*=teammate: 1\.0", (report / name).read_text())
