"""A whole LoRA job against a real `vllm serve`, which must follow the adapters far from the frozen model."""

import os
import subprocess
import sys

import pytest
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, ROLLOUT, name_the_cpu_build_vllm, pytestmark  # noqa: F401
from tests.support.adapters import read_adapter
from tests.support.families import example_model
from tests.support.jobs import run_folder, small_job

from rollcall.spec import JobResult

# A processor without bf16 instructions would fall back to fp32, in which nothing is lost to rounding.
ALWAYS_IN_BF16 = """
import runpy
from rollcall_runner.runtime import hardware
hardware._has_bf16_instructions = lambda: True
runpy.run_module("rollcall_runner", run_name="__main__")
"""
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
    program = ["-m", "rollcall_runner"] if ON_GPU else ["-c", ALWAYS_IN_BF16]
    done = subprocess.run([sys.executable, *program, folder.root], env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert JobResult.read(folder.result).summary["precision"] == "bf16"
    steps = folder.read_metrics()
    gaps, divergences = ([step[f"train/{name}"] for step in steps] for name in ("rollout_logprob_abs_diff", "kl"))
    print(family, gaps, divergences)
    # An engine that had stayed with the frozen model would be about √(2 KL) from the trainer.
    assert max(gaps) < 0.05 and divergences[0] < 1e-4 and divergences[-1] > 0.05
    assert all(factor.any() for name, factor in read_adapter(folder.export / "adapter")[0].items() if "attn" in name)
