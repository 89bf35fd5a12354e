"""The loop against Dynamo's real frontend and workers. ROLLCALL_DYNAMO_PYTHON is a Python with Dynamo and vLLM."""

import dataclasses
import json
import os
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from tests.e2e.test_training_vllm import ON_GPU, name_the_cpu_build_vllm, sockets  # noqa: F401
from tests.support.jobs import run_folder, small_job, start_runner
from tests.support.models import tiny_model, tiny_tokenizer

PYTHON = os.environ.get("ROLLCALL_DYNAMO_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not PYTHON, reason="set ROLLCALL_DYNAMO_PYTHON to a Python that has ai-dynamo"),
]
ROLLOUT = {"engine": "vllm", "enforce-eager": True, "gpu-memory-utilization": 0.1, "offload": "never"}


def start(project, job):
    folder = run_folder(project / "run", dataclasses.replace(job, framework="dynamo-vllm"))
    environment = {"ROLLCALL_VLLM_PYTHON": PYTHON}
    if not ON_GPU:
        environment |= name_the_cpu_build_vllm(project / "alias") | {"TORCH_COMPILE_DISABLE": "1"}
    return folder, start_runner(folder, os.environ | environment)


@pytest.mark.parametrize("prefill", [0, 1], ids=["aggregated", "prefill-apart"])
def test_dynamo_s_workers_follow_the_trainer(tmp_path, prefill, sockets):  # noqa: F811
    model = tiny_model(tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 3, "temperature": 0.2}')
    # Prompts longer than a block of the prefix cache, and seen again under new weights.
    data = {"path": "prompts.jsonl", "system-prompt": "Take your time. " * 20}
    settings = {"steps": 5, "samples_per_prompt": 8, "temperature": 0.6, "data": data, "max_prompt_len": 400}
    layout = {"cpu_ranks": 3, "rollout_gpus": 2} if prefill else {"gpus": int(ON_GPU)}
    if prefill and ON_GPU:
        pytest.skip("it lays three ranks out on the CPU")
    job = small_job(tmp_path, model, "bf16", rollout=ROLLOUT | {"prefill-engines": prefill}, **settings, **layout)
    (folder, runner), family = start(tmp_path, job), set()
    try:
        while runner.poll() is None and not folder.read_metrics():
            family |= set(psutil.Process(runner.pid).children(recursive=True))
            time.sleep(1)
        output, _ = runner.communicate()
    finally:
        runner.terminate()
    assert runner.returncode == 0, output

    assert sum(each.is_private and isinstance(each.address, tuple) for each in sockets) >= 3
    rows = folder.read_metrics()
    means = [row["train/logprob_mean"] for row in rows]
    assert max(means) - min(means) > 0.3  # The weights moved far, though the mean may have come back.
    assert max(row["train/rollout_logprob_abs_diff"] for row in rows) < 0.05
    for number in range(1 + prefill):  # each worker did its part
        lines = (folder.logs / f"prometheus-engine-{number}.txt").read_text().splitlines()
        assert sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:request_success_total")) >= 80
    _, alive = psutil.wait_procs(family, timeout=10)
    assert family and [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def model_that_repeats(folder, ids):
    """Its layers add nothing, so its embedding and head alone say which token follows which."""
    weights = load_file(tiny_model(folder, tie_word_embeddings=False) / "model.safetensors")
    weights = {name: torch.full_like(each, "norm" in name) for name, each in weights.items()}
    weights["model.embed_tokens.weight"][:, 0] = 1
    for place, token in enumerate(ids):
        weights["model.embed_tokens.weight"][token] = torch.eye(64)[(place + 1) % len(ids)]
        weights["lm_head.weight"][token, place] = 4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_reply_is_carried_across_the_bytes_of_a_character(tmp_path):
    """The emoji takes four tokens and a piece six, so Dynamo gets prompts that end inside it."""
    model = model_that_repeats(tmp_path / "model", tiny_tokenizer().encode("😀"))
    stale = {"max_staleness": 2, "importance_cap": 2, "max_response_len": 24}
    folder, runner = start(tmp_path, small_job(tmp_path, model, "bf16", int(ON_GPU), rollout=ROLLOUT, **stale))
    output, _ = runner.communicate()
    assert runner.returncode == 0, output
    samples = [json.loads(line) for path in folder.samples.iterdir() for line in path.read_text().splitlines()]
    assert [each["completion"] for each in samples] == ["😀" * 6] * 24
    assert not any(row["rollout/retries"] for row in folder.read_metrics())
