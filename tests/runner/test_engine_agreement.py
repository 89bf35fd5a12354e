"""What would make vLLM compute another model than the trainer is refused, or kept from it."""

import dataclasses
import os
import re

import pytest
from tests.support.jobs import rl_settings

from rollcall.fit.limits import unsupported_model, unsupported_training
from rollcall_runner.rollout.vllm.server import server_environment
from rollcall_runner.runtime import environment


@pytest.mark.parametrize("words", [["--quantization", "fp8"], ["-q=fp8"], ["--quantization_config.linear", "x"]])
def test_quantising_the_engine_is_refused(words):
    settings = rl_settings(rollout={"engine": "vllm", "extra-args": words})
    assert [each.setting for each in unsupported_training("vllm", "bf16", 1, 1, settings)] == ["rollout.extra-args"]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"attn_factor": 1.0, "beta_fast": 16, "attention_factor": None}, None),
        ({"attn_factor": 0.88}, "attn_factor"),
        ({"attention_factor": 1.0}, "attention_factor"),
        ({"mscale": 1.0, "mscale_all_dim": 1.0}, "mscale"),
        ({"apply_yarn_scaling": False}, "apply_yarn_scaling"),
    ],
)
def test_yarn_keys_that_only_one_side_reads_are_refused(keys, named):
    config = {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", "factor": 4.0, **keys}}
    causes = [each.cause for each in unsupported_model(config, rl_settings())]
    assert re.findall(r"`(\w+)`", " ".join(causes)) == ([named] if named else [])


@pytest.mark.slow
def test_any_salt_is_one_that_vllm_takes():
    from rollcall_runner.rollout.engine import Request, Sampling

    sampling = dataclasses.replace(Sampling(1, 1, 1.0, 1.0, 0, []), cache_salt="me@site/" * 30)
    assert re.fullmatch(r"[\w-]{1,128}", Request([0], sampling, 7, "").cache_salt)


@pytest.mark.parametrize("users", [{}, {"OMP_NUM_THREADS": "3"}])
def test_an_engine_gets_the_users_thread_count_but_not_the_trainers(monkeypatch, tmp_path, users):
    monkeypatch.setattr(os, "environ", dict(users))
    try:
        environment.prepare_environment(gpus=2, ranks=2, nodes=1)
        assert "OMP_NUM_THREADS" in os.environ
        assert server_environment([0], tmp_path).get("OMP_NUM_THREADS") == users.get("OMP_NUM_THREADS")
    finally:
        environment.trainers_variables.clear()
