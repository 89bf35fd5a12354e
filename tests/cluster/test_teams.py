"""Several users of one project, with real user ids."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from tests.support.sweeps import LOCAL, SweepProject
from tests.support.users import TEAM, User, give_to_team, why_no_users

from rollcall.cluster.host.team_umask import team_umask
from rollcall.config.team import make_shared, under_umask
from rollcall.spec import write_atomically
from rollcall.sweep.readers import EVERYONE, OWNER, is_narrower_than_usual, make_folder

pytestmark = pytest.mark.skipif(bool(why_no_users()), reason=why_no_users() or "")
ALICE, BOB, STRANGER = 61001, 61002, 61003


@pytest.fixture
def top():
    """pytest's own folders admit only their owner."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def project(top):
    return SweepProject(top / "team" / "project").configure(LOCAL, script=["hold=1"])


def run_as(user, *command):
    return subprocess.run([*user.prefix, *map(str, command)], env=os.environ | user.environment, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o775), (0o002, 0o2775)])
def test_a_teammate_follows_a_job_cannot_cancel_it_and_takes_it_over(top, project, umask, mode):
    give_to_team(project.root.parent, mode)
    (project.root / "data.jsonl").chmod(0o640)
    alice, bob = (project.used_by(User(uid, top, umask)) for uid in (ALICE, BOB))
    alice.rollcall("submit")
    try:
        alice.await_steps(1)
        assert f"1 job not stopped: queued by user {ALICE}" in bob.rollcall("cancel", status=1)
    finally:
        assert "Cancelled 1 job" in alice.rollcall("cancel")
        (project.runs / "go").touch()
    assert all(path.stat().st_mode & 0o020 for path in project.runs.glob("[!.]*/*.jsonl"))
    if umask == 0o022:  # as release 0.1 would have left it
        run_as(User(ALICE, top), "chmod", "g-w", *project.runs.glob("*/metrics.jsonl"))
        output = bob.rollcall("retry", "sweep-1", status=1)
        assert f"metrics.jsonl is user {ALICE}'s, and you cannot write to it. Nothing was queued." in output
        run_as(User(ALICE, top), "sh", "-c", output.split("`")[1])
    bob.configure(LOCAL, jobs=2, script=["hold=1"])
    assert f"You take over 1 job from user {ALICE}" in bob.rollcall("submit", "--wait")
    assert (project.steps(), len(project.starts())) == ([0, 1, 2] * 2, 3)
    assert alice.states() == ["succeeded"]

    stranger = User(STRANGER, top, groups=())
    found = run_as(stranger, "grep", "-rlsF", "-e", "1 + 1", "-e", 'rollout/reward_mean": 0.5', project.root)
    assert (found.stdout, found.returncode) == (b"", 2)
    assert run_as(stranger, "cat", project.runs / ".state/ledger/00000001.json").returncode == 0, "it got this far"
    assert not run_as(stranger, "find", project.root, "-writable", "!", "-type", "l").stdout


@pytest.mark.slow
def test_umask_077_keeps_jobs_private_and_the_ledger_whole(top, project):
    give_to_team(project.root.parent)
    project.configure(LOCAL).used_by(User(ALICE, top, 0o077)).rollcall("submit", "--wait")
    output = project.configure(LOCAL, jobs=2).used_by(User(BOB, top)).rollcall("submit", "--wait", status=1)
    assert "2 jobs: 1 private, 1 succeeded" in output
    assert len(project.starts()) == 2
    bob = project.used_by(User(BOB, top))
    assert "You cannot read any job of sweep-1." in bob.rollcall("report", "sweep-1", status=1)
    assert "you cannot read the settings" in bob.rollcall("status", "sweep-1", "seed=0", status=1)
    assert "no figures of 1 job that you cannot read" in bob.rollcall("report")


@pytest.mark.slow
def test_one_who_may_only_read_a_repository_gets_its_report(top, project):
    project.configure(LOCAL).rollcall("submit", "--wait")
    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)
    reader = User(STRANGER, top, groups=())
    assert "goes to a temporary folder" in project.used_by(reader).rollcall("report")
    (manifest,) = reader.home.glob("rollcall-report-*/manifest.json")
    assert "succeeded" in manifest.with_name("report.md").read_text()


_USE_CACHES = """
import sys
from pathlib import Path
from rollcall.cluster.host import once
from rollcall.registry.lock import write_lock
from rollcall_runner.tasks.data.cache import cached_file

team, name = Path(sys.argv[1]), sys.argv[2]
for older in team.glob("cache/overlays/[!.]*"):
    assert (older / "package/file").read_text() == older.name
    once.remove(older)

def build(partial):
    (partial / "package").mkdir(parents=True)
    (partial / "package/file").write_text("image")

once.build_once(team / "cache/overlays/image", build, lambda: None)
write_lock(team, {})
print(cached_file("key", lambda file: file.write(b"rows")))
"""


@pytest.mark.slow
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_each_user_can_build_and_prune_in_a_shared_cache_and_keeps_data_apart(top, umask):
    (team := top / "team").joinpath("hf").mkdir(parents=True)
    give_to_team(team, 0o770)
    for uid in (ALICE, BOB):
        done = run_as(User(uid, top, umask), "env", f"HF_HOME={team}/hf", sys.executable, "-c", _USE_CACHES, team, uid)
        assert (done.returncode, done.stderr) == (0, b"")
        assert {(team / name).stat().st_uid for name in ("cache/overlays/image", "images/lock.json")} == {uid}
    prepared = Path(done.stdout.decode().strip())
    assert (prepared.is_relative_to(team / "hf"), prepared.read_bytes()) == (True, b"rows")
    assert run_as(User(ALICE, top), "cat", prepared).returncode == 1


@pytest.fixture
def member(monkeypatch, top):
    """This process counts as one of the team, with the site's common group as its primary one."""
    monkeypatch.setattr(os, "getgroups", lambda: [TEAM])
    monkeypatch.setattr(os, "getgid", lambda: 61999)
    monkeypatch.setenv("HOME", str(top))
    monkeypatch.setenv("HF_HOME", str(top / "hf"))
    (top / "team").mkdir()
    with under_umask(0o022):
        yield top / "team"


@pytest.mark.parametrize(
    ("mode", "readers", "expected"),
    [
        (0o2775, EVERYONE, 0o775),
        (0o775, TEAM, 0o770),
        (0o2775, TEAM + 7, 0o750),
        (0o2775, OWNER, 0o700),
        (0o2755, EVERYONE, 0o755),
        (0o1777, EVERYONE, 0o755),
    ],
)
def test_only_a_team_that_may_read_a_folder_may_write_to_it(member, mode, readers, expected):
    give_to_team(member, mode)
    make_folder(member / "run", readers)
    assert (member / "run").stat().st_mode & 0o777 == expected


def test_a_folder_that_its_owner_has_closed_stays_closed(member):
    give_to_team(member)
    (member / "runs").mkdir(mode=0o700)
    make_shared(member / "runs" / "ledger")
    assert [path.stat().st_mode & 0o777 for path in (member / "runs", member / "runs/ledger")] == [0o700, 0o755]


def test_a_private_sentence_stays_out_of_a_teams_ledger_under_any_umask(member):
    give_to_team(member)
    with under_umask(0o077):
        assert (is_narrower_than_usual(OWNER, member), is_narrower_than_usual(OWNER, member.parent)) == (True, False)


def test_a_jobs_umask_does_not_open_the_users_own_caches_to_another_group(member, top):
    give_to_team(member)
    assert team_umask(member) == 0o022
    top.chmod(0o700)
    assert (team_umask(member), team_umask(top)) == (0o002, 0o022)


def test_a_replaced_file_keeps_its_group(member):
    (member / "lock.json").touch()
    give_to_team(member, 0o770)
    write_atomically(member / "lock.json", "{}")
    assert (member / "lock.json").stat().st_gid == TEAM
