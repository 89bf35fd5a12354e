"""A whole LoRA job against a real `vllm serve`, which must follow the adapters far from the frozen model."""

import os

import pytest
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, ROLLOUT, name_the_cpu_build_vllm, pytestmark  # noqa: F401
from tests.support.adapters import read_adapter
from tests.support.families import example_model
from tests.support.jobs import run_folder, small_job, start_runner

# Random routers are nearly tied, so a GPU's routes are replayed. vLLM's CPU build reports none.
CASES = {
    "qwen3": ({}, {"rollout": ROLLOUT | {"offload": "always"}} if ON_GPU else {}),
    "glm4_moe": ({"moe_intermediate_size": 64, "initializer_range": 0.05}, {"routing_replay": ON_GPU}),
}


@pytest.mark.long
@pytest.mark.parametrize("family", CASES)
def test_the_gap_stays_small_while_the_model_moves(tmp_path, family):
    changes, settings = CASES[family]
    model = example_model(tmp_path / "model", family, **{"head_dim": 64} | changes)
    common = {"lora": {"rank": 16}, "lr": 3e-3, "kl_coef": 1e-3, "steps": 5, "max_response_len": 32, "rollout": ROLLOUT}
    folder = run_folder(tmp_path / "run", small_job(tmp_path, model, "bf16", int(ON_GPU), **common | settings))
    variables = {"ROLLCALL_VLLM_PYTHON": str(PYTHON)}
    if not ON_GPU:
        variables |= name_the_cpu_build_vllm(tmp_path / "alias") | {"TORCH_COMPILE_DISABLE": "1"}
    runner = start_runner(folder, os.environ | variables)
    output, _ = runner.communicate()
    assert runner.returncode == 0, output
    steps = folder.read_metrics()
    gaps, divergences = ([step[f"train/{name}"] for step in steps] for name in ("rollout_logprob_abs_diff", "kl"))
    print(family, gaps, divergences)
    # An engine that had stayed with the frozen model would be about √(2 KL) from the trainer.
    assert max(gaps) < 0.05 and divergences[0] < 1e-4 and divergences[-1] > 0.05
    assert all(factor.any() for name, factor in read_adapter(folder.export / "adapter")[0].items() if "attn" in name)
