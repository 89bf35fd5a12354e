import dataclasses
import io
import json
import os
import re

import pytest
from tests.support.sweeps import SLURM

import rollcall
from rollcall.api import cleaning, submitting
from rollcall.cluster.state import lease
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.evidence.bundles.bundle import verify
from rollcall.spec import JobResult
from rollcall.spec.manifest import write_run_manifest

pytestmark = pytest.mark.slow
SIZE = 2**18


class Jobs:
    """Submits three jobs of 4 steps. Each keeps every step, and evaluated best at its second."""

    def __init__(self, site):
        site.configure(SLURM, jobs=3, steps=4)
        site.rollcall("submit", "--offline")
        self.site, ledger = site, Ledger(Store(site.project.runs))
        self.done, self.cancelled, self.pending = self.folders = [ledger.store.run(job_id) for job_id in ledger.jobs]
        site.rollcall("cancel", self.done.root.name, self.cancelled.root.name)
        for folder in self.folders:
            for step in range(1, 5):
                (saved := folder.checkpoints / f"step-{step:06}").mkdir(parents=True)
                (saved / "weights").write_bytes(os.urandom(SIZE))
                (saved / "progress.json").write_text(json.dumps({"version": 3, "files": {"weights": {"bytes": SIZE}}}))
            (folder.checkpoints / ".0a1b2c3d.partial").mkdir()
            rows = ({"step": step, "eval/reward_mean": float(step == 1)} for step in range(4))
            folder.metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        spec = StoredSpecs(ledger).get(self.done.root.name)
        spec.write(self.done.spec)
        self.done.export.mkdir()
        (self.done.export / "model.safetensors").write_text("trained")
        JobResult("succeeded", summary={"steps": 4}).write(self.done.result)
        write_run_manifest(spec, self.done, [], 0, {})

    def kept(self):
        """Gives each job's steps as digits, with a dot for a leftover."""
        names = ([path.name for path in sorted(folder.checkpoints.iterdir())] for folder in self.folders)
        return ["".join("." if name[0] == "." else name[-1] for name in its if name != "hf") for its in names]


@pytest.fixture
def jobs(site, monkeypatch):
    monkeypatch.setattr(submitting, "refusals", lambda *_: [])  # it starts a process
    return Jobs(site)


def test_it_shows_first_and_each_option_frees_only_its_own(site, jobs):
    assert re.search(r"steps 1, 3 +5\d\d KiB(.|\n)*Nothing was removed", site.rollcall("clean"))
    assert round(rollcall.load(site.project.root).clean().bytes / SIZE) == 3
    assert not json.loads(site.rollcall("clean", "--json"))["is_done"]
    assert jobs.kept() == [".1234"] * 3

    assert "Freed " in site.rollcall("clean", "--yes")
    assert jobs.kept() == ["24", "234", ".1234"]
    site.rollcall("clean", "--yes", "--finished")
    assert jobs.kept() == ["2", "234", ".1234"]
    assert "name its sweeps or jobs" in site.rollcall("clean", "--yes", "--stopped", status=1)
    site.rollcall("clean", "--yes", "--stopped", "cancelled")
    assert jobs.kept() == ["2", "2", ".1234"]
    assert verify(jobs.done.root).intact
    assert "Nothing to queue" in site.rollcall("submit", "--offline", "--where", "seed=0")

    longer = ["submit", "--offline", "--where", "seed=0", "--set", "steps=9"]
    assert f"steps 3 to 4, which {jobs.done.root.name} has made" in site.rollcall(*longer, status=1)
    assert "has freed their checkpoints" in site.rollcall("retry", jobs.cancelled.root.name, status=1)
    assert "1 job to queue" in site.rollcall("submit", "--offline", "--set", "seed=5")
    assert "Queued 1 job" in site.rollcall(*longer, "--yes")


def test_a_job_that_is_queued_while_the_user_reads_keeps_all(site, jobs, monkeypatch):
    class Answer(io.StringIO):
        def isatty(self):
            return True

        def readline(self):
            rollcall.load(site.project.root).retry(jobs.cancelled.root.name)
            return "y\n"

    monkeypatch.setattr("sys.stdin", Answer())
    assert "in use by now" in site.rollcall("clean", "--stopped", "*", status=1)
    assert jobs.kept() == ["24", ".1234", ".1234"]


def test_what_other_jobs_need_stays(site, jobs, monkeypatch):
    site.project.write("configs/next-master.yaml", f"broken: [ from: {jobs.done.root.name}@1")
    links = {
        jobs.pending.root.name: {"how": "extended", "job": jobs.done.root.name},
        jobs.cancelled.root.name: {"how": "continued", "job": "0" * 12, "step": 1},
    }

    def with_parent(specs, job_id, get=StoredSpecs.get):
        return dataclasses.replace(get(specs, job_id), provenance={"parent": links.get(job_id)})

    monkeypatch.setattr(StoredSpecs, "get", with_parent)
    site.rollcall("clean", "--yes", "--finished", "--stopped", "*")
    assert jobs.kept() == ["124", "234", ".1234"]


def test_doubt_keeps_a_checkpoint(site, jobs):
    (jobs.done.checkpoints / "step-000004/weights").write_text("cut short")
    lease.Lease.take(jobs.cancelled, lambda: True)  # an attempt that Slurm no longer lists
    site.rollcall("clean", "--yes")
    assert jobs.kept() == ["234", ".1234", ".1234"]
    (jobs.done.export / "model.safetensors").unlink()
    assert "whose own model is gone" in site.rollcall("clean", "--yes", "--finished", "--stopped", "*")
    assert jobs.kept()[0] == "234"


def test_a_file_that_another_job_links_frees_nothing_and_another_users_stays(site, jobs, monkeypatch):
    first = jobs.done.checkpoints / "step-000001"
    (jobs.pending.checkpoints / "linked").hardlink_to(first / "weights")
    project = rollcall.load(site.project.root)
    assert round(project.clean(jobs.done.root.name).bytes / SIZE) == 1

    def one_foreign(path, files_below=cleaning.files_below):
        return [file._replace(uid=file.uid + (path == first)) for file in files_below(path)]

    monkeypatch.setattr(cleaning, "files_below", one_foreign)
    assert [item.step for item in project.clean(yes=True).kept if item.reason == "foreign"] == [1]
    assert first.exists()


def test_usage_counts_compile_caches_and_clean_frees_the_unused(site):
    site.configure(SLURM)
    (folder := Store(site.project.runs).own_compiled).mkdir(mode=0o700, parents=True)
    for name in ("used.zip", "unused.zip"):
        (folder / name).write_bytes(os.urandom(SIZE))
    os.utime(folder / "unused.zip", (0, 0))
    assert re.search(r"compile caches 5\d\d KiB", site.rollcall("usage"))
    assert re.search(r"compile caches +256 KiB +unused(.|\n)*1 compile cache \(256 KiB\)", site.rollcall("clean", "-y"))
    assert [path.name for path in folder.iterdir()] == ["used.zip"]
