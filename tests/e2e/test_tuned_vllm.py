"""Our scheduler and patches, against vLLM's own code but without a server."""

import json
import os
import subprocess
from pathlib import Path

from tests.e2e.test_training_vllm import PYTHON, pytestmark  # noqa: F401
from tests.support.models import tiny_model

from rollcall_runner.rollout.vllm import patches

ROOT = Path(__file__).parents[2]
PATCHED = """
import json, subprocess, sys, types
from rollcall_runner.rollout.vllm.patches import patch_server, patch_worker
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.v1.worker import gpu_worker

class Measuring(gpu_worker.Worker):
    def __init__(self):
        self.model_runner = types.SimpleNamespace(profile_cudagraph_memory=lambda: 9)

gpu_worker.Worker.determine_available_memory = lambda worker: worker.model_runner.profile_cudagraph_memory()
patch_server()
patch_worker()
started = []
sys.addaudithook(lambda event, given: event == "subprocess.Popen" and started.append(str(given[1])))
overrides = {}, {"head_dtype": "model"}
heads = [ModelConfig(sys.argv[1], dtype="bfloat16", hf_overrides=own).head_dtype for own in overrides]
again = [each for each in started if "registry" in each]
graphs = Measuring().determine_available_memory()
crowded = types.SimpleNamespace(total_memory=100, free_memory=20, device_="cuda")
def starts(fixed):
    try:
        cache = types.SimpleNamespace(gpu_memory_utilization=0.4, kv_cache_memory_bytes=fixed)
        return gpu_worker.request_memory(crowded, cache) > 0
    except ValueError:
        return False
print(json.dumps([str(heads), again, SamplingParams.for_sampler_warmup().top_k, graphs, starts(5), starts(None)]))
"""


def in_vllms_python(*words, **variables):
    path = os.pathsep.join(map(str, [ROOT, ROOT / "deploy", ROOT / "runners", os.environ.get("PYTHONPATH", "")]))
    done = subprocess.run([PYTHON, *words], env=os.environ | variables | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


def test_our_scheduler_plans_and_replies_as_vllms_does(tmp_path):
    seen = in_vllms_python("-m", "tests.support.schedulers", tiny_model(tmp_path))
    assert all(seen[kind] > 10 for kind in ("preempted", "stop", "length", "abort", "gone", "split", "held"))
    assert seen["our_outputs"] < seen["outputs"] / 2


def test_the_patches_take_hold(tmp_path):
    wanted = {patches.VARIABLE: ",".join([*patches.ALWAYS, patches.OWN_MEMORY])}
    found = in_vllms_python("-c", PATCHED, tiny_model(tmp_path / "model"), VLLM_CACHE_ROOT=str(tmp_path), **wanted)
    assert found == ["[torch.float32, torch.bfloat16]", [], 0, 0, True, False]
