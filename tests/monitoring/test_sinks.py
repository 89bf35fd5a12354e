import sys
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from tests.support.runs import write_run
from tests.support.wandb_files import wandb_runs

from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.telemetry import monitor, sinks

OFFLINE = {"project": "test", "mode": "offline"}
REWARD, BEFORE = "rollout/reward_mean", "eval_initial/reward_mean"


def train(tmp_path, rewards, first=0, raises=False, **monitoring):
    """Makes one attempt at a job of 5 steps. `rewards` begin with those of the steps before `first`."""
    folder = RunFolder(write_run(tmp_path / "job1", {"steps": 5}, status=None, monitoring=monitoring))
    folder.logs.mkdir(exist_ok=True)
    steps = [{REWARD: reward} | ({} if step else {BEFORE: 0.125}) for step, reward in enumerate(rewards)]
    rows = [{"version": 1, "step": step} | metrics for step, metrics in enumerate(steps)]
    with suppress(ZeroDivisionError), ExitStack() as at_exit:
        with ExitStack() as running:
            watcher = monitor.Monitor(JobSpec.read(folder.spec), folder, True, running, at_exit)
            for step in range(first, len(steps)):
                watcher.record(step, steps[step], rows[: step + 1])
        if raises:
            raise ZeroDivisionError
    return folder


@pytest.mark.slow
def test_tensorboard_has_a_parents_steps_and_each_step_once_after_a_resume_counted_from_1(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, [0.25] * 4, first=1, tensorboard=True)
    folder = train(tmp_path, [0.25, 0.25, 0.75, 0.75, 0.75], first=2, tensorboard=True)
    events = EventAccumulator(str(folder.sinks / "tensorboard")).Reload()
    found = {name: [(event.step, event.value) for event in events.Scalars(name)] for name in (REWARD, BEFORE)}
    assert found == {REWARD: [(1, 0.25), (2, 0.25), (3, 0.75), (4, 0.75), (5, 0.75)], BEFORE: [(0, 0.125)]}


@pytest.mark.slow
def test_wandb_hears_how_each_attempt_ended_and_gets_a_new_run_for_redone_steps(tmp_path, monkeypatch, caplog):
    for name, value in {"HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)

    def attempt(*arguments, **options):
        folder = train(tmp_path, *arguments, wandb=OFFLINE, **options)
        runs = wandb_runs(folder)
        for path in folder.sinks.glob("wandb/offline-run-*/*.wandb"):  # two of one second would share a folder
            path.unlink()
        return [run | {"steps": {step: row.get(REWARD) for step, row in run["steps"].items()}} for run in runs]

    (requeued,) = attempt([1, 2])
    assert requeued == {"id": "job1", "tags": [], "exit_code": 1, "preempted": True, "steps": {0: None, 1: 1, 2: 2}}
    (failed,) = attempt([1, 2, 3, 4], first=2, raises=True)
    assert (failed["id"], failed["exit_code"], failed["preempted"], failed["steps"][4]) == ("job1", 1, False, 4)
    superseded, finished = attempt([1, 2, 30, 40, 50], first=2)
    assert (superseded["id"], superseded["tags"]) == ("job1", ["superseded"])
    assert (finished["id"], finished["exit_code"]) == ("job1-2", 0)
    assert finished["steps"] == {0: None, 1: 1, 2: 2, 3: 30, 4: 40, 5: 50}
    assert "wandb failed" not in caplog.text


def test_a_failure_after_the_last_step_is_a_failure(tmp_path, monkeypatch):
    endings = []
    writer = SimpleNamespace(held=0, write=lambda point: None, close=endings.append)
    monkeypatch.setitem(sinks.OPENERS, "wandb", lambda *_: writer)
    for raises in (False, True):
        train(tmp_path, [0.5] * 5, raises=raises, wandb=OFFLINE)
    assert endings == ["finished", "failed"]


def test_a_sink_that_is_not_installed_costs_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(tmp_path, [0.5] * 3, wandb=OFFLINE)
    assert caplog.text.count("wandb failed, and the job goes on without it: ModuleNotFoundError") == 1


def test_a_sink_that_hangs_holds_up_neither_the_steps_nor_the_end(tmp_path, monkeypatch, caplog):
    released = threading.Event()
    hanging = SimpleNamespace(held=0, write=lambda point: released.wait(), close=lambda ending: None)
    monkeypatch.setitem(sinks.OPENERS, "wandb", lambda *_: hanging)
    monkeypatch.setattr(monitor, "_SINK_PATIENCE_S", 0.05)
    folder = train(tmp_path, [0.5] * 3, wandb=OFFLINE)
    released.set()
    assert "rollcall_steps_done 3.0" in (folder.logs / "prometheus-trainer-0.txt").read_text()
    assert "is left behind" in caplog.text
