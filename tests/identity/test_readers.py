"""Nothing that is written is more readable than the inputs that it quotes."""

import os
import stat

import pytest
from tests.support.project import MASTER
from tests.support.sweeps import SweepProject

from rollcall.cluster.state.snapshot import Snapshot
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit.job_readers import JobReaders
from rollcall.config.runner import Runner
from rollcall.spec import JobResult
from rollcall.sweep.readers import EVERYONE, OWNER, make_folder, narrowest, readers_of

GROUP, RUNNERS = os.getgid(), "configs/runners.yaml"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("folder", "file", "readers", "made"),
    [
        (0o755, 0o644, EVERYONE, 0o755),
        (0o711, 0o644, EVERYONE, 0o755),
        (0o755, 0o600, OWNER, 0o700),
        (0o700, 0o644, OWNER, 0o700),
        (0o755, 0o604, OWNER, 0o700),
        (0o750, 0o644, GROUP, 0o750),
        (0o755, 0o640, GROUP, 0o750),
    ],
)
def test_a_file_and_the_folders_above_it_count(tmp_path, folder, file, readers, made):
    data = tmp_path / "data/train.jsonl"
    data.parent.mkdir(mode=folder)
    data.touch(mode=file)
    (tmp_path / "link").symlink_to(data)
    assert readers_of([tmp_path / "link"], beside=tmp_path / "runs") == readers
    (tmp_path / "old").mkdir()
    for name in ("old", "new"):
        make_folder(tmp_path / name, readers)
        make_folder(tmp_path / name, EVERYONE)
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == made


def test_the_inputs_own_group_is_admitted_or_nobody(tmp_path):
    other = GROUP + 4321
    make_folder(tmp_path / "run", other)  # only root can give it to a group that is not its own
    status = (tmp_path / "run").stat()
    assert (status.st_gid, stat.S_IMODE(status.st_mode)) == ((GROUP, 0o700) if os.getuid() else (other, 0o750))
    assert (narrowest([other, EVERYONE, None]), narrowest([other, GROUP])) == (other, OWNER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "private", ["prompts.jsonl", "key.json", "rewards.py", "model/model.safetensors", MASTER, RUNNERS]
)
def test_a_submission_hides_what_quotes_a_private_input(site, private):
    project, runs = site.project, site.project.root / "runs"
    project.edit("path: prompts.jsonl", "path: prompts.jsonl, system-prompt: [You are a nurse, You are a doctor]")
    project.edit("launcher: none, gpus", "launcher: none, account: ward-7, gpus", RUNNERS)
    (project.root / private).chmod(0o600)
    site.rollcall("submit")
    assert [spec.provenance["readers"] for spec in site.specs()] == [OWNER] * 2

    def is_open(path):
        folders = [folder for folder in path.parents if folder.is_relative_to(runs)]
        return path.stat().st_mode & 0o044 and all(folder.stat().st_mode & 0o011 for folder in folders)

    quoted = {MASTER: b"You are a nurse", RUNNERS: b"ward-7"}.get(private) or (project.root / private).read_bytes()
    files = [path for path in runs.rglob("*") if path.is_file() and not path.is_symlink()]
    holders = [path for path in files if quoted in path.read_bytes()]
    assert (bool(holders), list(filter(is_open, holders))) == (not private.startswith("model"), [])


def test_a_private_launcher_closes_its_copies(project):
    project.write("launch.sh", "export REGISTRY_PASSWORD=made-up")
    (project.root / "launch.sh").chmod(0o700)
    Snapshot(
        Store.of_project(project.root),
        project.root,
        [Runner("site", {"executor": "slurm", "launcher": "launch.sh"})],
        [],
    ).take()
    files = [path for path in (project.root / "runs").rglob("*") if path.is_file() and not path.is_symlink()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in files if path.read_bytes().endswith(b"=made-up")] == [
        0o400
    ] * 2


def test_public_inputs_stay_readable(site):
    site.rollcall("submit")
    folders = [path for path in (site.project.root / "runs").rglob("*") if path.is_dir()]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o755}


@pytest.mark.slow
def test_a_run_of_private_rows_and_its_report_admit_nobody_else(tmp_path):
    project = SweepProject(tmp_path / "project").configure()
    (project.root / "data.jsonl").chmod(0o600)
    project.rollcall("run")
    project.rollcall("report")
    (job,) = project.jobs()
    assert "1 + 1" in project.starts()[0]["data"]
    for folder in (job["id"], "reports/sweep-1"):
        assert stat.S_IMODE((project.runs / folder).stat().st_mode) == 0o700


@pytest.mark.parametrize("kind", ["models", "datasets"])
@pytest.mark.parametrize(
    ("access", "mode", "readers"),
    [("public", 0o755, EVERYONE), ("private", 0o755, OWNER), ("gated", 0o755, OWNER), ("private", 0o775, GROUP)],
)
def test_a_hub_repository_that_is_not_public_closes_the_folders(site, hub, monkeypatch, kind, access, mode, readers):
    monkeypatch.setenv("HF_TOKEN", "granted")
    hub.repos[name := f"{kind}/org/ours"] = "1" * 40
    getattr(hub, access, set()).add(name)
    site.project.edit("./model" if kind == "models" else "prompts.jsonl", "org/ours")
    (runs := site.project.root / "runs").mkdir()
    runs.chmod(mode)
    site.rollcall("submit")
    assert {spec.provenance["readers"] for spec in site.specs()} == {readers}

    site.rollcall("submit", "--offline", "--set", "seed=5")  # the Hub's last answer is on record
    assert {spec.provenance["readers"] for spec in site.specs()} == {readers}


def test_a_hub_repository_about_which_nothing_is_known_closes_them_too(site):
    site.project.edit("prompts.jsonl", "org/ours")
    site.rollcall("submit", "--offline")
    assert {spec.provenance["readers"] for spec in site.specs()} == {OWNER}


@pytest.mark.parametrize(("mode", "readers"), [(0o644, EVERYONE), (0o600, OWNER)])
@pytest.mark.parametrize("file", ["prompts.jsonl", "rewards.py"])
def test_a_retry_closes_the_folders_of_a_job_that_was_stored_without_readers(site, monkeypatch, file, mode, readers):
    with monkeypatch.context() as as_in_the_release:
        as_in_the_release.setattr(JobReaders, "new", lambda _, job: job)
        site.rollcall("submit")
    site.finish(JobResult("failed", "no luck"))
    (site.project.root / file).chmod(mode)
    site.rollcall("retry")
    assert {spec.provenance["readers"] for spec in site.specs()} == {readers}
