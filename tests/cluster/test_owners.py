"""Whose sweep, job and image is whose. Here a teammate is this process with another answer from `getuid`."""

import contextlib
import json
import os

import pytest
from tests.support.sweeps import SLURM, SweepProject, gated

from rollcall.cluster import advance
from rollcall.cluster.host import processes, slurm
from rollcall.cluster.images.container import container_of
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.registry.lock import Pin, write_lock

pytestmark = pytest.mark.slow
KEY = "tiny-bf16-site-vllm"


@pytest.fixture
def teammate(monkeypatch):
    @contextlib.contextmanager
    def acting():
        with monkeypatch.context() as patch:
            patch.setattr(os, "getuid", lambda: 61002)
            yield

    return acting


def jobs(site, *targets):
    return json.loads(site.rollcall("status", "--json", *targets, status=None))


def submit(site, runner=SLURM, status=0, **settings):
    site.configure(runner, **settings)
    return site.rollcall("submit", status=status)


def test_commands_default_to_ones_own_last_submission(site, teammate):
    submit(site, jobs=2)
    site.rollcall("cancel")
    with teammate():
        assert "You have submitted nothing here, and the last sweep, sweep-1, is" in site.rollcall("status")
        assert "name it: `rollcall retry sweep-1`" in site.rollcall("retry", status=1)
        assert "status sweep-2" in submit(site, jobs=3, steps=4)
    assert "status sweep-3" in site.rollcall("retry", jobs(site)[0]["id"])
    assert "sweep-1, 2 jobs: 1 pending, 1 cancelled" in site.rollcall("status")
    assert "status sweep-1" in site.rollcall("retry")
    assert "Cancelled 2 jobs" in site.rollcall("cancel")
    assert "3 jobs not stopped: queued by user 61002" in site.rollcall("cancel", "*", status=1)
    with teammate():
        assert "sweep-2, 3 jobs: 3 pending" in site.rollcall("status")


def test_a_change_supersedes_no_job_of_a_teammate(site, teammate):
    with teammate():
        submit(site)
    site.project.write("data.jsonl", '{"prompt": "2 + 2", "answer": "4"}\n')
    site.rollcall("submit", "--rerun-outdated", "--cancel-superseded")
    assert len(site.queue()) == 2


def test_advance_queues_no_job_of_a_teammate_even_one_taken_over_under_its_hands(site, teammate, monkeypatch):
    (site.slurm / "refuse-sbatch").touch()
    submit(site, status=1)
    ledger, retry = Ledger(Store(site.project.runs)), advance.retry

    def overtaken(*arguments, **options):
        with teammate():
            site.rollcall("submit", status=1)
        (site.slurm / "refuse-sbatch").unlink()
        return retry(*arguments, **options)

    monkeypatch.setattr(advance, "retry", overtaken)
    for _ in range(2):
        advance.advance(ledger, list(ledger.jobs.values()))
    assert (site.queue(), jobs(site)[0]["state"]) == ([], "unsubmitted")


def test_a_process_that_proc_hides_is_not_taken_for_dead(monkeypatch):
    process = processes.this_process()
    monkeypatch.setattr(processes, "_birth", lambda pid: None)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert (processes.is_alive(process), processes.is_alive(process | {"pid": 2**22 + 1})) == (None, False)


def test_a_name_in_slurm_begins_with_the_entry_and_survives_damage(site):
    site.configure(SLURM)
    master = json.loads((site.project.root / "configs/test-master.yaml").read_text())
    site.project.write("configs/test-master.yaml", master | {f"{KEY}-two": master[KEY]})
    assert f"--job-name={KEY}+1@rollcall-" in site.rollcall("submit", "--dry-run")
    site.rollcall("submit")
    (batch,) = (site.project.runs / ".state/batches").iterdir()
    assert {row.partition("|")[0] for row in site.queue()} == {f"{KEY}+1@rollcall-{batch.name}"}
    assert {slurm.batch_of(name(batch.name)) for name in (slurm.judge_name, slurm.feeder_name)} == {None}
    (batch / "batch.json").write_text("{")
    site.rollcall("cancel")
    assert site.queue() == []


def test_jobs_that_the_release_queued_or_awaits_keep_the_names_that_it_knows(site):
    submit(site, scenarios=gated(True))
    site.project.write(site.slurm / "queue", (site.slurm / "queue").read_text().replace(f"{KEY}@", ""))
    for record in site.project.runs.glob(".state/batches/*/batch.json"):
        record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "title"}))
    assert [job["state"] for job in jobs(site)] == ["pending"] * 3
    site.rollcall("cancel", awaited := jobs(site)[-1]["id"])
    site.rollcall("retry", awaited)
    assert [row.partition("-")[0] for row in site.queue()] == ["rollcall", "gate", "rollcall", "rollcall"]


def test_status_says_why_a_job_is_unsubmitted(site):
    (site.slurm / "refuse-sbatch-1").touch()
    submit(site, status=1)
    assert "Unsubmitted:\n  sbatch: error: refused for the test" in site.rollcall("status")
    assert "refused for the test" in jobs(site)[0]["reason"]

    submit(site, SLURM | {"max-submit": 2}, jobs=3)
    site.project.write(site.slurm / "queue", site.queue()[-1] + "\n")
    assert "held it back, and no job is left in Slurm to queue it. (2 jobs)" in site.rollcall("status")


def test_prune_spares_what_another_projects_jobs_need(site, tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_CACHE", str(cache := tmp_path / "cache"))
    runner = SLURM | {"launcher": "enroot", "cache-dir": "$TEAM_CACHE"}
    site.configure(runner)
    write_lock(site.project.root, {"docker.io/vllm/vllm-openai:v0.26.0": Pin(f"sha256:{'a' * 64}", ("x86_64",))})
    site.rollcall("submit", "--offline")
    ledger = Ledger(Store(site.project.runs))
    batch = next(iter(ledger.claims.values()))[0].folder.read()
    container = container_of(ledger.store, batch, *batch.images)
    container.overlay.mkdir(parents=True)
    container.squash_file.parent.mkdir()
    for image in (container.squash_file, unused := cache / "images/sha256-b-x86_64.sqsh"):
        image.touch()
    monkeypatch.delenv("TEAM_CACHE")
    other = SweepProject(tmp_path / "other").configure(SLURM | {"cache-dir": str(cache)})

    def left_by_prune():
        site.rollcall("-C", str(other.root), "images", "prune", "--yes")
        return [path.exists() for path in (container.squash_file, container.overlay, unused)]

    assert left_by_prune() == [True, True, False]
    (site.slurm / "refuse-squeue").touch()
    assert left_by_prune() == [True, True, False], "jobs that cannot be seen may need it"
    (site.slurm / "refuse-squeue").unlink()
    site.rollcall("cancel")
    assert left_by_prune() == [False] * 3
