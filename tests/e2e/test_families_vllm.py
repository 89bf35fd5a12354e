"""The newer families against a real `vllm serve`, which must follow the trainer through its updates."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from tests.e2e.test_lora_vllm import ALWAYS_IN_BF16
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, ROLLOUT, name_the_cpu_build_vllm, pytestmark  # noqa: F401
from tests.support.families import example_model
from tests.support.jobs import run_folder, small_job

DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.05, "head_dim": 256}
# On Hopper, vLLM takes FlashInfer's delta rule without asking whether that is installed.
TRITONS = {"rollout": ROLLOUT | {"extra-args": [*ROLLOUT.get("extra-args", []), "--gdn-prefill-backend=triton"]}}
DELTA_RULE = TRITONS if ON_GPU and not importlib.util.find_spec("flashinfer") else {}
# Random routers are nearly tied, so a GPU's routes are replayed. vLLM's CPU build reports none.
CASES = {
    "mistral": ({"sliding_window": 16}, {} if ON_GPU else {"rollout": ROLLOUT | {"extra-args": ["--block-size=16"]}}),
    "qwen3_5": (DELTA_NET, DELTA_RULE),
    "qwen3_5_moe": (DELTA_NET | {"moe_intermediate_size": 64}, DELTA_RULE | {"routing_replay": ON_GPU}),
    "glm4_moe": ({"moe_intermediate_size": 64, "initializer_range": 0.05}, {"routing_replay": ON_GPU}),
}


@pytest.mark.long
@pytest.mark.parametrize("family", CASES)
def test_the_gap_stays_small_after_updates(tmp_path, family):
    changes, settings = CASES[family]
    model = example_model(tmp_path / "model", family, **{"head_dim": 64} | changes)
    rollout = settings.get("rollout", ROLLOUT) | {"enforce-eager": not ON_GPU}
    job = small_job(tmp_path, model, "bf16", int(ON_GPU), max_response_len=32, **settings | {"rollout": rollout})
    folder, variables = run_folder(tmp_path / "run", job), {"ROLLCALL_VLLM_PYTHON": str(PYTHON)}
    if not ON_GPU:
        path = [*name_the_cpu_build_vllm(tmp_path / "alias").values(), os.environ.get("PYTHONPATH", "")]
        variables |= {"PYTHONPATH": os.pathsep.join(filter(None, path)), "TORCH_COMPILE_DISABLE": "1"}
    program = ["-m", "rollcall_runner"] if ON_GPU else ["-c", ALWAYS_IN_BF16]  # vLLM's CPU delta net takes no fp32
    done = subprocess.run([sys.executable, *program, folder.root], env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    steps = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
    gaps = [step["train/rollout_logprob_abs_diff"] for step in steps]
    print(family, gaps)
    assert [step["train/updates"] for step in steps] == [1, 1, 1] and max(gaps) < 0.05
