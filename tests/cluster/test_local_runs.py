"""The real command and submitit's local executor, with the scripted runner."""

import json
import os
import pty
import shutil
import signal

import pytest
from tests.support.sweeps import LOCAL, SCRIPTED_RUNNER, SweepProject, is_running, wait_for

pytestmark = pytest.mark.slow


def supervisor_of(project):
    return json.loads(next(project.runs.glob("*/attempt.json")).read_text())["process"]["pid"]


def test_run_prints_each_step_and_a_summary_and_repeats_nothing(project):
    output = project.configure(script=["leave-child"]).rollcall("run")
    assert [line.split()[1] for line in output.splitlines() if line.startswith("step ")] == ["1/3", "2/3", "3/3"]
    assert "0.500 at first, 0.500 at last" in output
    assert "estimated peak VRAM  1.5 GiB" in output
    assert "\x1b" not in output
    assert not is_running(project.starts()[0]["child"])
    assert "the scripted runner has started" in project.rollcall("logs")

    again = project.rollcall("run")
    assert "Nothing to queue" in again
    assert "at last" in again
    assert len(project.starts()) == 1


def test_run_on_a_terminal_keeps_a_live_table(project):
    project.configure(script=["hold=2"]).environment |= {"TERM": "xterm", "COLUMNS": "120"}
    ours, theirs = pty.openpty()
    process = project.start("run", stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    while not all(word in screen for word in (b"STATE", b"elapsed", b"step 2/3")):
        screen += os.read(ours, 65536)
    (project.runs / "go").touch()
    while b"run folder" not in screen:
        screen += os.read(ours, 65536)
    assert process.wait(60) == 0
    os.close(ours)


def test_a_failure_shows_its_cause_and_only_retry_runs_it_again(project):
    output = project.configure(script=["fail=CUDA out of memory in step 1"]).rollcall("run", status=1)
    assert "failed (gpu-memory)" in output
    assert "CUDA out of memory in step 1" in output
    assert "max-tokens-per-gpu" in output
    assert "Left as they are: 1 failed" in project.rollcall("submit")

    (project.runs / project.jobs()[0]["id"] / "go").touch()
    project.rollcall("retry", "--wait")
    assert len(project.starts()) == 2


def test_a_runner_that_writes_no_result_is_explained_from_its_log(project):
    output = project.configure(script=["say=libcudart.so is missing", "exit=3"]).rollcall("run", status=1)
    assert "exited with status 3" in output
    assert "| libcudart.so is missing" in output
    assert "libcudart.so" in project.result(project.jobs()[0]["id"])["error"]


def test_six_jobs_share_two_gpus_two_at_a_time(project):
    project.configure(LOCAL | {"gpus-per-node": 2}, jobs=6, script=["hold=1"])
    project.environment["CUDA_VISIBLE_DEVICES"] = "GPU-a,GPU-b"
    project.rollcall("submit")
    wait_for(lambda: len(project.starts()) == 2, "two starts")
    assert sorted(project.states()) == ["pending"] * 4 + ["running"] * 2

    uses = {"GPU-a": [], "GPU-b": []}
    for job in project.finish():
        (start,) = project.starts(job["id"])
        ended = project.result(job["id"])["summary"]["ended"]
        uses[start["environment"]["CUDA_VISIBLE_DEVICES"]] += [(start["time"], ended)]
    for spans in uses.values():
        times = [time for span in sorted(spans) for time in span]
        assert times and times == sorted(times)


def test_submissions_run_in_their_order(project):
    project.configure(script=["hold=1"])
    for seed in range(5):
        project.rollcall("submit", "--set", f"seed={seed}")
    (project.runs / "go").touch()
    wait_for(lambda: len(list(project.runs.glob("*/result.json"))) == 5, "five results")
    folders = sorted(project.runs.glob("*/spec.json"), key=lambda spec: project.starts(spec.parent.name)[0]["time"])
    assert [json.loads(spec.read_text())["settings"]["seed"] for spec in folders] == [0, 1, 2, 3, 4]


def test_a_queued_job_runs_what_was_submitted(project, tmp_path):
    runner = shutil.copytree(SCRIPTED_RUNNER, tmp_path / "runner")
    project.environment["PYTHONPATH"] = project.environment["PYTHONPATH"].replace(str(SCRIPTED_RUNNER), str(runner))
    project.write(
        "rewards/mine.py", "from rewards.base import BASE\ndef score(c, a): return BASE + float(open('bonus').read())"
    )
    project.write("rewards/base.py", "BASE = 2")
    project.write("bonus", "0.25")
    (tmp_path / "outside.jsonl").write_text("as submitted")
    project.configure(jobs=2, script=["hold=0"], reward="rewards.mine:score", data={"path": "../outside.jsonl"})
    project.rollcall("submit")
    for path in (project.root / "rewards/base.py", runner / "rollcall_runner/__main__.py", tmp_path / "outside.jsonl"):
        path.write_text("broken (")
    assert [(job["state"], job["reward"]) for job in project.finish()] == [("outdated", 2.25)] * 2
    assert [start["data"] for start in project.starts()] == ["as submitted"] * 2


def test_cancel_stops_running_and_waiting_jobs_and_retry_resumes(project):
    project.configure(jobs=2, script=["hold=2", "leave-child"]).rollcall("submit")
    project.await_steps(2)
    assert "Cancelled 2 jobs" in project.rollcall("cancel")
    assert project.jobs("--watch")[1]["state"] == project.states()[0] == "cancelled"
    (start,) = project.starts()
    assert not is_running(start["pid"])
    assert not is_running(start["child"])

    project.rollcall("retry")
    assert [project.steps(job["id"]) for job in project.finish()] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("options", "settings", "saves"), [([], {}, True), (["--now"], {}, False), ([], {"save_interval": 0}, False)]
)
def test_cancel_waits_for_a_save_unless_told_not_to(project, options, settings, saves):
    project.configure(script=["hold=2", "save-for=1"], **settings).rollcall("submit")
    project.await_steps(2)
    project.rollcall("cancel", *options)
    if options:
        project.jobs("--watch")
    log = next(project.runs.glob("*/logs/job.log")).read_text()
    assert ("warnings: 1\n" in log, log.endswith("rollcall: cancelled\n")) == (saves, True)
    assert (project.states(), len(project.starts())) == (["cancelled"], 1)


def test_ctrl_c_cancels_a_local_run(project):
    def hear_ctrl_c():  # a shell's background commands ignore it, and their children inherit that
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    process = project.configure(script=["hold=1"]).start("run", start_new_session=True, preexec_fn=hear_ctrl_c)
    while not (line := process.stdout.readline()).startswith("step 1/3"):
        assert line
    process.send_signal(signal.SIGINT)
    assert "Cancelled 1 local job" in process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert project.jobs("--watch")[0]["state"] == "cancelled"
    assert not is_running(project.starts()[0]["pid"])


def test_a_job_whose_supervisor_is_killed_is_lost_and_submitted_again(project):
    project.configure(script=["hold=2"]).rollcall("submit")
    project.await_steps(2)
    os.kill(supervisor_of(project), signal.SIGKILL)
    wait_for(lambda: not is_running(project.starts()[0]["pid"]), "the runner's end")
    assert "was lost" in project.rollcall("status", "--watch", status=1)
    project.rollcall("submit", "--wait")
    assert project.steps() == [0, 1, 2]


def test_requeues_without_progress_end_the_job(project):
    output = project.configure(script=["stall"]).rollcall("run", status=1)
    assert "3 attempts in a row ended without a new step" in output
    assert len(project.starts()) == 3


def test_logs_follow_until_the_job_ends(project):
    project.configure(script=["hold=1"]).rollcall("submit")
    process = project.start("logs", "-f")
    while "the scripted runner has started" not in (line := process.stdout.readline()):
        assert line
    (project.runs / "go").touch()
    assert process.communicate(timeout=60)[0].endswith("rollcall: succeeded\n")


def test_awkward_names_stay_text(tmp_path):
    words = 'it\'s "a" $(touch PWNED) `touch PWNED` 100% é'
    project = SweepProject(tmp_path / words.replace("%", ""))
    project.write(f"{words}.jsonl", "awkward")
    project.configure(script=[f"say={words}\nmore"], data={"path": f"{words}.jsonl"}).rollcall("run")
    assert f"{words}\nmore" in project.rollcall("logs")
    assert project.starts()[0]["data"] == "awkward"
    assert not list(tmp_path.rglob("PWNED"))
