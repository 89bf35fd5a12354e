"""Two runner processes as two nodes on loopback, without Slurm."""

import dataclasses
import os
import re
import shutil
import signal

import psutil
import pytest
from tests.support.jobs import REWARD, fork_runner, run_folder, small_job, small_settings, start_runner
from tests.support.listeners import listeners, try_as_a_stranger, ways_in
from tests.support.models import tiny_model
from tests.support.samples import MOE
from tests.support.sweeps import wait_for

from rollcall.cluster.node.stalls import explain_stall
from rollcall.spec import EXIT_INTERRUPTED, JobResult
from rollcall.spec.meeting import Meeting

pytestmark = pytest.mark.slow
# Each node holds one replica, split over its two ranks.
LAYOUT = {"cpu_ranks": 4, "tp": 2, "steps": 4, "samples_per_prompt": 8}
HOLDING = f"""
import pathlib, time, psutil
{REWARD.replace("letters", "plain")}
calls = 0
def letters(completion, answer):
    global calls
    calls += 1
    here, rank = pathlib.Path(__file__).parent, psutil.Process().parent()
    ranks = [each for each in rank.parent().children() if each.cmdline() == rank.cmdline()]
    is_first = rank == min(ranks, key=lambda each: (each.create_time(), each.pid))
    if calls == 16 and not is_first:  # each of two engines has one prompt a step
        (here / "other-done").touch()
    while is_first and calls > 8 and (here / "hold").exists():
        if (here / "other-done").exists():
            (here / "held").touch()
        time.sleep(0.05)
    assert not (is_first and (here / "fail").exists()), "the judge is down"
    return plain(completion, answer)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(tmp_path, model):
    job = Job(tmp_path, model)
    yield job
    for runner in job.runners:
        runner.kill()
        runner.communicate()


class Job:
    def __init__(self, project, model):
        self.project, self.runners = project, []
        self.spec = dataclasses.replace(small_job(project, model, **LAYOUT), nodes=2)
        self.folder = run_folder(project / "run", self.spec)
        (project / "my_reward.py").write_text(HOLDING)

    def start(self, meeting, starts=(fork_runner, fork_runner)):
        options = [f"--meeting={meeting}", "--address=127.0.0.1"]
        self.runners = [start(self.folder, arguments=[*options, f"--node={node}"]) for node, start in enumerate(starts)]

    def hold_in_the_second_step(self):
        (self.project / "hold").touch()
        self.start("first")
        wait_for(lambda: (self.project / "held").exists() or self.runners[0].poll() is not None, "the second step")
        assert self.runners[0].poll() is None, self.runners[0].communicate()[0]

    def ranks(self):
        runners = [psutil.Process(runner.pid) for runner in self.runners]
        nodes = [[child for child in runner.children() if child.cmdline() == runner.cmdline()] for runner in runners]
        return [rank for node in nodes for rank in sorted(node, key=lambda rank: (rank.create_time(), rank.pid))]

    def statuses(self):
        for runner in self.runners:
            print(runner.communicate(timeout=200)[0])
        return [runner.returncode for runner in self.runners]


def test_two_nodes_save_resume_and_end_equal_to_one(job, tmp_path, model):
    job.hold_in_the_second_step()
    outcomes = try_as_a_stranger(listeners([*job.ranks(), *(psutil.Process(each.pid) for each in job.runners)]))
    assert outcomes and not ways_in(outcomes)
    assert (job.folder.logs / "attempts/first/store").stat().st_mode & 0o077 == 0
    os.kill(job.ranks()[0].pid, signal.SIGUSR2)
    (tmp_path / "hold").unlink()
    assert job.statuses() == [EXIT_INTERRUPTED] * 2
    assert len(job.folder.read_metrics()) == 2

    job.start("second", (fork_runner, start_runner))  # real nodes differ in their hash seeds
    alone = run_folder(tmp_path / "alone", dataclasses.replace(job.spec, nodes=1))
    job.runners.append(fork_runner(alone))
    assert job.statuses() == [0, 0, 0]
    rows = job.folder.read_metrics()
    assert min(row["train/grad_norm"] for row in rows) > 0
    assert max(row["train/rollout_logprob_abs_diff"] for row in rows) < 1e-4
    assert [row["train/loss"] for row in rows] == [row["train/loss"] for row in alone.read_metrics()]
    assert (job.folder.export / "model.safetensors").read_bytes() == (alone.export / "model.safetensors").read_bytes()


def test_a_stall_names_the_rank_that_is_waited_for_and_a_death_ends_both_nodes(job):
    job.hold_in_the_second_step()
    stall = explain_stall(job.spec, Meeting(job.folder, "first"), 60)
    assert re.search(r"rank 0 \(node 0\): at \S+/rl/producer.py:", stall.message)  # it waits for its samples
    (others,) = stall.lines
    assert others.startswith("rank 1 (node 0), 2 (node 1), 3 (node 1): waiting for others at ")

    ranks = job.ranks()
    ranks[3].kill()
    assert job.statuses() == [1, 1]
    error = JobResult.read(job.folder.result).error
    assert error.startswith("node 1 (")
    assert "trainer rank 3 was killed by SIGKILL" in error
    assert not any(rank.is_running() for rank in ranks)


def test_engines_on_a_node_of_their_own_follow_the_trainer_through_a_rewards_failure(job, tmp_path):
    model = tiny_model(tmp_path / "moe", "qwen3_moe", **MOE)
    apart = LAYOUT | {"rollout_gpus": 2, "ep": 2, "fixed_samples": True}
    job.spec = dataclasses.replace(job.spec, model=str(model), settings=small_settings(**apart))
    job.spec.write(job.folder.spec)
    job.hold_in_the_second_step()
    (tmp_path / "fail").touch()
    (tmp_path / "hold").unlink()
    assert job.statuses() == [1, 1]
    error = JobResult.read(job.folder.result).error
    assert "the judge is down" in error and "saved at step 1," in error

    (tmp_path / "fail").unlink()
    job.start("second")
    assert job.statuses() == [0, 0]
    rows = job.folder.read_metrics()
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert abs(rows[-1]["train/logprob_mean"] - rows[0]["train/logprob_mean"]) > 0.1  # the weights moved
    assert max(row["train/rollout_logprob_abs_diff"] for row in rows) < 1e-4


# The ranks import an environment, so this one can give them the room that a GPU would, and a slow disk.
COPYING = """
import pathlib, time, torch
from rollcall_runner.training.checkpoint_writer import PlannedSave
from rollcall_runner.training.checkpoints import Checkpoints
class Silent:
    def __init__(self, messages, answer): ...
    def step(self, reply): ...
here, write = pathlib.Path(__file__).parent, PlannedSave.write
def write_late(planned, team):
    while COPIERS == 4 and not (here / "run/samples/step-000002.jsonl").exists():
        time.sleep(0.05)
    write(planned, team)
Checkpoints._room = lambda _: 2**30 * (torch.distributed.get_rank() < COPIERS)
PlannedSave.write = write_late
"""


@pytest.mark.long
@pytest.mark.parametrize("copiers", [4, 1])
def test_a_checkpoint_from_the_ranks_copies_holds_its_own_step(job, tmp_path, copiers):
    """Where all ranks have room, the writing waits until the next step is done, which must not wait for it."""
    (tmp_path / "copying.py").write_text(f"COPIERS = {copiers}{COPYING}")
    settings = small_settings(**LAYOUT, save_interval=2, environment={"class": "copying:Silent"})
    dataclasses.replace(job.spec, settings=settings).write(job.folder.spec)
    (tmp_path / "my_reward.py").write_text(REWARD)
    job.start("first")
    assert job.statuses() == [0, 0]
    assert min(row["train/grad_norm"] for row in job.folder.read_metrics()) > 0
    unbroken = (job.folder.export / "model.safetensors").read_bytes()

    shutil.rmtree(job.folder.export)
    shutil.rmtree(job.folder.checkpoints / "step-000004")
    job.folder.result.unlink()
    job.start("second")
    assert "Resumed from" in job.runners[0].communicate(timeout=200)[0]
    assert (job.folder.export / "model.safetensors").read_bytes() == unbroken
