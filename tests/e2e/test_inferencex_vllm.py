"""One of InferenceX's scripts, in its unchanged checkout, against vLLM's CPU build. No other host can be reached."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tests.e2e.test_training_vllm import ON_GPU, PYTHON, name_the_cpu_build_vllm
from tests.support.models import tiny_model

from rollcall.spec import JobResult, RunFolder

CHECKOUT = os.environ.get("ROLLCALL_TEST_INFERENCEX")
pytestmark = [
    *(pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)),
    pytest.mark.skipif(ON_GPU or not CHECKOUT, reason="needs a checkout in ROLLCALL_TEST_INFERENCEX, and no GPU"),
]
SMALL = {"tp": 1, "conc": 2, "isl": 32, "osl": 8}


def test_a_deepseek_script_serves_and_measures_a_tiny_model(tmp_path):
    model = tiny_model(tmp_path / "model")
    (tmp_path / "runners.yaml").write_text("runners: {'cluster:b200-dgxc': {executor: local, launcher: none}}")
    environment = os.environ | name_the_cpu_build_vllm(tmp_path / "alias")
    environment |= {"ROLLCALL_RUNNERS": str(tmp_path / "runners.yaml"), "ROLLCALL_RUNS": str(tmp_path / "runs")}
    environment |= {"PATH": f"{PYTHON.parent}:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}
    environment |= {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCH_COMPILE_DISABLE": "1"}
    offline = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", CHECKOUT, CHECKOUT, "--unshare-net"]
    row = ["dsv4-fp4-b200-vllm", "--where", "ep=1"]
    changes = [f"--set={name}={value}" for name, value in (SMALL | {"model": model}).items()]
    command = [*offline, sys.executable, "-m", "rollcall", "-C", CHECKOUT, "run", "--offline", *row, *changes]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout

    (folder,) = (RunFolder(spec.parent) for spec in tmp_path.glob("runs/*/spec.json"))
    theirs = json.loads((folder.root / "benchmark/result.json").read_text())
    assert (theirs["completed"], theirs["max_concurrency"], Path(theirs["model_id"])) == (20, 2, model)
    assert JobResult.read(folder.result).summary["output_tokens_per_s"] == theirs["output_throughput"]
    served = (folder.root / "benchmark/server.log").read_text()
    assert all(flag in served for flag in ("'block_size': 256", "'kv_cache_dtype': 'fp8'", "'max_model_len': 296"))
