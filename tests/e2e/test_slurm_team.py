"""Two unprivileged users of one project, under a real Slurm with slurmdbd, and with the scripted runner."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from tests.support.guest import in_guest
from tests.support.sandbox import Sandbox
from tests.support.slurm import Slurm, why_no_accounting
from tests.support.sweeps import SLURM, SweepProject, wait_for
from tests.support.users import TEAM, User, give_to_team

pytestmark = [pytest.mark.slow, pytest.mark.guest, pytest.mark.long]
pytestmark += [pytest.mark.skipif(bool(why_no_accounting()), reason=why_no_accounting() or "")]
UIDS = {"alice": 61001, "bob": 61002}
LIMIT = 3


@pytest.fixture(scope="module")
def slurm():
    assert in_guest(), "Slurm needs the users' names, and only the guest's files may get them"
    with Path("/etc/passwd").open("a") as users, Path("/etc/group").open("a") as groups:
        users.writelines(f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in UIDS.items())
        groups.writelines([*(f"{name}:x:{uid}:\n" for name, uid in UIDS.items()), f"lab:x:{TEAM}:alice,bob\n"])
    with Sandbox() as sandbox:
        slurm = Slurm(sandbox, open_folder(), accounted=True)
        slurm.run("sacctmgr", "--immediate", "add", "account", "lab")
        slurm.run("sacctmgr", "--immediate", "add", "user", "alice,bob", "account=lab", f"MaxSubmitJobs={LIMIT}")
        stored = slurm.run("sacctmgr", "-nP", "show", "associations", "account=lab", "format=User,MaxSubmit")
        assert {f"{name}|{LIMIT}" for name in UIDS} <= set(stored.split()), (slurm.folder / "slurmdbd.log").read_text()
        yield slurm


def open_folder():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    return folder


@pytest.fixture
def team(slurm):
    top = open_folder()
    project = SweepProject(top / "project", slurm.sandbox.prefix, slurm.environment).configure(SLURM)
    give_to_team(top, 0o2770)
    users = [User(uid, top) for uid in UIDS.values()]
    yield [(user, project.used_by(user)) for user in users]
    for name in UIDS:
        slurm.run("scancel", f"--user={name}")
    wait_for(lambda: not slurm.queue(), "an empty queue")


def charged(slurm, name):
    """The users that Slurm's accounting has for the jobs of this name."""
    rows = slurm.run("sacct", "--allusers", "--allocations", "--array", "-nP", "--format=JobName,User").splitlines()
    return Counter(row.partition("|")[2] for row in rows if row.startswith(name))


def test_two_users_under_a_submit_limit_each_queue_and_pay_for_only_their_own(slurm, team):
    (_, alice), (second, bob) = team
    alice.configure(SLURM, jobs=4, script=["hold=1"])
    assert "holds back 2 jobs" in alice.rollcall("submit")
    assert Counter(slurm.queue("%u")) == {"alice": LIMIT}
    assert {name.partition("@")[0] for name in slurm.queue("%j") if "@" in name} == {"tiny-bf16-site-vllm"}

    output = bob.rollcall("cancel", "sweep-1", status=1)
    assert "4 jobs not stopped: queued by alice" in output
    assert "Cancelled" not in output
    bob.configure(SLURM, jobs=7, script=["hold=1"])
    assert "3 jobs to queue" in bob.rollcall("submit")
    assert (len(alice.jobs()), len(bob.jobs())) == (4, 7)

    (alice.runs / "go").touch()
    wait_for(lambda: not slurm.queue(), "both sweeps to drain", patience_s=1500)
    assert bob.states() == ["succeeded"] * 7
    assert Counter(start["environment"]["SLURM_JOB_USER"] for start in bob.starts()) == {"alice": 4, "bob": 3}
    wait_for(lambda: charged(slurm, "tiny-") == {"alice": 4, "bob": 3}, "the accounting")
    tries = [
        slurm.succeeds(*second.prefix, "sbatch", "--hold", f"--array=1-{n}", "--wrap=true") for n in (LIMIT + 1, 1)
    ]
    assert tries == [False, True], "the limit is Slurm's"


def test_a_job_outlives_its_controller_is_preempted_and_is_taken_over(slurm, team):
    (_, alice), (second, bob) = team
    runner = SLURM | {"partition": "graceful"}
    alice.configure(runner, jobs=2, steps=6, script=["hold=3", "hold-again"]).rollcall("submit")
    alice.await_steps(6)
    ending, staying = alice.jobs()

    slurm.kill_controller()
    assert "Unable to contact slurm controller" in alice.rollcall("submit", status=1)
    (alice.runs / ending["id"] / "go").touch()
    wait_for(lambda: (alice.runs / ending["id"] / "result.json").exists(), "a result without the controller")
    slurm.start_controller()
    wait_for(lambda: slurm.succeeds("squeue"), "the controller")
    wait_for(lambda: slurm.queue() == [staying["slurm_id"]], "the controller to hear of the end")
    assert "Nothing to queue" in alice.rollcall("submit")
    assert (alice.states(), len(alice.starts())) == (["succeeded", "running"], 2)

    urgent = ["--partition=urgent", "--gres=gpu:2", "--mem=64", "--output=/dev/null", "--chdir=/", "--wrap=true"]
    slurm.run(*second.prefix, "sbatch", *urgent)
    slurm.hurry([staying["slurm_id"]])
    wait_for(lambda: len(alice.starts(staying["id"])) == 2, "the preempted job's second start")
    assert "requeueing after 3 steps" in bob.rollcall("logs", staying["id"])
    assert alice.starts(staying["id"])[-1]["environment"]["SLURM_RESTART_COUNT"] == "1"

    assert "Cancelled 1 job." in alice.rollcall("cancel", "--now")
    wait_for(lambda: not slurm.queue(), "the cancelled job's end")
    (alice.runs / "go").touch()
    assert "You take over 1 job from alice" in bob.rollcall("retry", "sweep-1", "--wait")
    assert alice.steps(staying["id"]) == [0, 1, 2, 3, 4, 5]
    assert [start["environment"]["SLURM_JOB_USER"] for start in alice.starts(staying["id"])] == [
        "alice",
        "alice",
        "bob",
    ]
