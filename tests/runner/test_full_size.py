"""The shipped Qwen3-30B-A3B entries' trainers, built whole on meta tensors, stay within the estimate."""

import json

import pytest
from tests.support.forks import output_of
from tests.support.jobs import rl_settings
from tests.support.manual import REPO
from tests.support.project import QWEN3_30B

import rollcall
from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape


def measured(model, *jobs):
    output = output_of("tests.support.meta_trainer", model, *(json.dumps(settings.mapping) for settings in jobs))
    return json.loads(next(line for line in output.splitlines() if line.startswith("[{")))


@pytest.mark.slow
def test_the_reference_workloads_hold_their_weights_and_adam_once(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    jobs = [job.spec.rl for job in rollcall.load(REPO).plan("qwen3moe-bf16-h100-vllm", where={"logp": "fused"})]
    assert [settings.gpus for settings in jobs] == [2, 8]
    for settings, phases in zip(jobs, measured(tmp_path, *jobs), strict=True):
        memory = Memory(ModelShape.of(QWEN3_30B), settings, "bf16", 79 * GIB)
        state = memory.trainer()["weights"] + memory.trainer()["gradients"]
        adam = memory.host(settings.gpus)["Adam"] / settings.gpus
        extra = {"start-up": 0, "resume": 0, "sync": memory.trainer_phases()["export"]["gathered weights"]}
        for phase, peak in phases.items():
            assert state * 0.99 < peak["gpu"] < state * 1.01 + extra[phase], (phase, peak["gpu"] / GIB)
            assert adam * 0.98 < peak["host"] <= adam, (phase, peak["host"] / GIB)


@pytest.mark.slow
@pytest.mark.long
def test_with_lora_the_frozen_weights_are_held_once_and_have_no_other_state(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    settings = rl_settings(lora={"rank": 16}, gpus=8, tp=4, ep=8)
    (peaks,) = measured(tmp_path, settings)
    estimates = Memory(ModelShape.of(QWEN3_30B), settings, "bf16", 79 * GIB).trainer_phases()
    state = sum(estimates["start-up"].values()) - estimates["start-up"]["bucket"]
    for phase, extra in {"start-up": 0, "resume": 0, "sync": estimates["export"]["gathered weights"]}.items():
        assert state * 0.99 < peaks[phase]["gpu"] < state * 1.01 + extra, (phase, peaks[phase]["gpu"] / state)
