"""Whole jobs on several ranks, over real NCCL and real vLLM. `make test-gpu` runs these, and prints their figures."""

import functools
import json
import os
import shutil

import pytest
import torch
from tests.gpu.cases import CASES, COMMON
from tests.support.jobs import rl_settings

from rollcall.spec import JobResult

CAN_RUN = os.environ.get("ROLLCALL_TEST_ON_CPU") or shutil.which("nvidia-smi")
pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.skipif(not CAN_RUN, reason="needs an NVIDIA GPU")]
GAP, MOST_GAP = "train/rollout_logprob_abs_diff", 0.05
STALE = [name for name, case in CASES.items() if "max-staleness" in case.settings]
MOST_DISTANCE = 0.1  # bf16 rounds each layout's sums differently; a sum that lacks a rank is 0.5 away or more


def distance(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-30))


def figures(rows, key):
    return ", ".join(f"{row[key]:.3g}" for row in rows)


@functools.cache
def on_one_rank(model):
    from tests.gpu.hooks import gradients_of
    from tests.support.trainers import team

    from rollcall_runner.runtime.hardware import DTYPES, usable_precision

    return gradients_of(team(), model, DTYPES[usable_precision("bf16", team().device)], rl_settings(**COMMON))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.hook == "gradients"])
def test_gradients_are_one_ranks(name, models, ended):
    plain = on_one_rank(models[CASES[name].model])
    ours = torch.load(ended().project / "gradients.pt")
    assert ours.keys() == plain.keys() and all(each.any() for each in plain.values())
    worst, key = max((distance(ours[key], plain[key]), key) for key in plain)
    print(f"{name}: the furthest gradient is {worst:.2g} away ({key})")
    assert all(distance(ours[key], plain[key]) < MOST_DISTANCE for key in plain), (worst, key)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("overlap", "withheld", "resume", *STALE)])
def test_the_engines_follow_the_trainer(name, ended):
    job = ended()
    rows = job.folder.read_metrics()
    print(f"{name}: {job.seconds:.0f} s; gaps {figures(rows, GAP)}; syncs {figures(rows, 'perf/weight_sync_s')} s")
    assert len(rows) == COMMON["steps"] and all(row["train/grad_norm"] > 0 for row in rows)
    assert all(row[GAP] < MOST_GAP for row in rows)
    assert list(job.folder.export.glob("*.safetensors"))


@pytest.mark.parametrize("name", ["overlap"])
def test_engines_apart_run_one_update_behind(name, ended):
    rows = ended().folder.read_metrics()
    print(f"{name}: gaps {figures(rows, GAP)}")
    assert [row["rollout/staleness"] for row in rows] == [0, 1, 1]
    assert rows[0][GAP] < MOST_GAP < rows[1][GAP]


@pytest.mark.parametrize("name", STALE)
def test_replies_carry_over_a_sync(name, ended):
    job, probe = ended(), "train/probe_logprob_abs_diff"
    rows = job.folder.read_metrics()
    lines = [json.loads(line) for file in job.folder.samples.iterdir() for line in file.read_text().splitlines()]
    cut = sum(len(line.get("written_by", [])) > 1 for line in lines)
    print(f"{name}: ages {figures(rows, 'rollout/staleness')}; probes {figures(rows, probe)}; {cut} replies were cut")
    assert len(rows) == job.case.settings["steps"] and all(row["train/grad_norm"] > 0 for row in rows)
    assert 0 < max(row["rollout/staleness"] for row in rows) <= job.case.settings["max-staleness"]
    assert cut and all(row[probe] < MOST_GAP for row in rows)


@pytest.mark.parametrize("name", ["withheld"])
def test_a_missed_sync_fails_the_job(name, ended):
    job = ended(1)
    error = JobResult.read(job.folder.result).error
    print(f"{name}: {error[:100]}")
    assert "new weights no longer reach the engine" in error, job.log_ends()
    assert len(job.folder.read_metrics()) == 1


@pytest.mark.parametrize("name", ["resume"])
def test_a_killed_job_gets_adams_state_back(name, ended):
    job = ended(1, 0)
    assert len(job.folder.read_metrics()) == COMMON["steps"]
    for rank in range(job.case.gpus):
        first, resumed = (torch.load(job.project / f"{attempt}-{rank}.pt") for attempt in ("first", "resumed"))
        kinds = {key.rpartition("/")[2] for key in first["before"]}
        assert kinds >= {"master_param", "exp_avg", "exp_avg_sq", "step"}
        torch.testing.assert_close(resumed["before"], first["before"], atol=0, rtol=0)
        # A GPU's backward pass does not repeat bit for bit, so the next update is judged by how far it went.
        missed = {
            key: distance(resumed["after"][key].float() - start.float(), first["after"][key].float() - start.float())
            for key, start in first["before"].items()
            if key.startswith("/optimizer")
        }
        worst = max(missed, key=missed.get)
        print(f"{name}: rank {rank} has {len(missed)} states; the next update is {missed[worst]:.2g} away ({worst})")
        assert all(each < MOST_DISTANCE for each in missed.values())
