import sys
import threading
from contextlib import ExitStack, contextmanager

import pytest
from tests.support.runs import write_run

from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.telemetry import monitor, sinks

OFFLINE = {"project": "test", "mode": "offline"}


def train(tmp_path, steps, reward=0.5, **monitoring):
    folder = RunFolder(write_run(tmp_path / "job1", {}, status=None, monitoring=monitoring))
    folder.logs.mkdir(exist_ok=True)
    with ExitStack() as running:
        watcher = monitor.Monitor(JobSpec.read(folder.spec), folder, True, running)
        for step in steps:
            watcher.record(step, {"rollout/reward_mean": reward})
    return folder


@pytest.mark.slow
def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, range(4), 0.25, tensorboard=True)
    folder = train(tmp_path, range(2, 5), 0.75, tensorboard=True)
    events = EventAccumulator(str(folder.sinks / "tensorboard")).Reload().Scalars("rollout/reward_mean")
    assert [(event.step, event.value) for event in events] == [(0, 0.25), (1, 0.25), (2, 0.75), (3, 0.75), (4, 0.75)]


@pytest.mark.slow
def test_wandb_records_the_steps_offline(tmp_path, monkeypatch, caplog):
    for name, value in {"HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    folder = train(tmp_path, range(3), 0.3125, wandb=OFFLINE)
    (record,) = folder.sinks.glob("wandb/offline-run-*/run-job1.wandb")
    assert record.read_bytes().count(b"0.3125") >= 3
    assert "wandb failed" not in caplog.text


def test_a_sink_that_is_not_installed_costs_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(tmp_path, range(3), wandb=OFFLINE)
    assert caplog.text.count("wandb failed, and the job goes on without it: ModuleNotFoundError") == 1


def test_a_sink_that_hangs_holds_up_neither_the_steps_nor_the_end(tmp_path, monkeypatch, caplog):
    released = threading.Event()

    @contextmanager
    def hanging(*_):
        yield lambda step, metrics: released.wait()

    monkeypatch.setitem(sinks.OPENERS, "wandb", hanging)
    monkeypatch.setattr(monitor, "_SINK_PATIENCE_S", 0.05)
    folder = train(tmp_path, range(3), wandb=OFFLINE)
    released.set()
    assert "rollcall_steps_done 3.0" in (folder.logs / "prometheus-trainer-0.txt").read_text()
    assert "is left behind" in caplog.text
