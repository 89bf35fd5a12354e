"""Made-up run folders, laid out as the runner writes them."""

import copy
import dataclasses
import json

import numpy as np
from scipy.signal import lfilter

from rollcall.spec import JobResult, JobSpec, RunFolder, write_json
from rollcall.spec.manifest import write_run_manifest
from rollcall.spec.serving import RequestRecord

KERNEL_GATE = {"kind": "kernel", "baseline": {"logp": "native"}, "candidate": {"logp": "fused"}}
ENVIRONMENT = {"python": "3.12.1", "packages": {"torch": "2.11.0"}, "hardware": {"gpu": "H100"}}
PROVENANCE = {"kit": "a" * 64, "reward": "b" * 64, "lock": "c" * 64, "contents": {"model": "1" * 40, "data": "d" * 64}}
TIMINGS = 24  # of each path on the fixed samples
_COUNTERS = "train/rl_kernel_linear_logp"


def noise(rng, shape, deviation, correlation=0.0):
    """Stationary AR(1) series, along the last axis."""
    shocks = rng.normal(0, deviation, shape)
    shocks[..., 1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], shocks)


def step_rows(steps, fused=True, seed=0):
    rng = np.random.default_rng([seed, fused])

    def around(value):
        return value * (1 + noise(rng, steps, 0.03, 0.3))

    columns = {
        "rollout/reward_mean": 0.7 - 0.5 * np.exp(-3 * np.arange(steps) / steps) + noise(rng, steps, 0.05),
        "rollout/response_len_mean": around(300),
        "rollout/truncated_share": around(0.1),
        "rollout/tied_groups": np.ones(steps),
        "rollout/tokens_per_s": around(9000),
        "train/loss": noise(rng, steps, 0.02),
        "train/grad_norm": around(0.5),
        "train/updates": np.ones(steps),
        "train/entropy": np.linspace(0.8, 0.4, steps),
        "train/lr": np.full(steps, 1e-6),
        "train/clipped_share": np.zeros(steps),
        "train/ratio_max": np.ones(steps),
        "train/rollout_ratio_max": np.full(steps, 1.3),
        "train/logprob_mean": around(-0.6),
        "train/rollout_logprob_abs_diff": around(0.015),
        "train/rl_kernel_fallback_count": np.zeros(steps),
        "perf/peak_vram_bytes": around(2**34 if fused else 2**35).round(),
        "perf/logprob_s": around(0.05 if fused else 0.09),
    }
    for name, value in {
        "call_count": 2,
        "token_count": 900,
        "dispatch_elapsed_s": 0.01,
        "tokens_per_call": 450,
    }.items():
        columns[f"{_COUNTERS}_{name}_delta"] = np.full(steps, value * fused)
        columns[f"{_COUNTERS}_{name}_total"] = np.full(steps, value * fused).cumsum()
    phases = {"rollout": 3.0, "reward": 0.2, "train": 1.5, "weight_sync": 0.3}
    columns |= {f"perf/{name}_s": around(seconds) for name, seconds in phases.items()}
    columns["perf/step_s"] = sum(columns[f"perf/{name}_s"] for name in phases)
    lines = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{"version": 1, "step": step} | dict(zip(columns, line, strict=True)) for step, line in enumerate(lines)]


def fixed_samples(time_ratio=0.6, memory_ratio=0.7, deviation=0.02, seed=0):
    rng = np.random.default_rng(seed)

    def path(error, seconds, peak):
        errors = {"logprob_error_mean": error, "logprob_error_max": 8 * error}
        errors |= {"hidden_grad_error": 0.002 + error / 2, "weight_grad_error": 0.002 + error / 3}
        timings = seconds * (1 + noise(rng, TIMINGS, deviation, 0.3))
        return errors | {"logprob_mean": -3.3, "seconds": timings.tolist(), "peak_bytes": peak}

    return {
        "version": 1,
        "response_tokens": 3500,
        "fused_backend": "triton",
        "fused_calls": 15,
        "fused_fallbacks": 0,
        "model_gradient": {"norm": 23.0, "fused_to_native": 0.015, "native_to_native": 0.0},
        "paths": {"native": path(0.02, 0.02, 2**35), "fused": path(2e-6, 0.02 * time_ratio, memory_ratio * 2**35)},
    }


def requests(rng, prompts=256, repeats=2, accuracy_gain=0.0, time_ratio=1.0, correlation=0.5, spread=0.0):
    """Prompts keep their difficulty and length in every arm; queues make neighbouring requests slow together."""
    skill, lengths = np.random.default_rng(0).beta(2, 2, prompts), np.random.default_rng(1).lognormal(0, 0.5, prompts)
    records = []
    for repeat in range(repeats):
        latencies = (
            time_ratio
            * lengths
            * np.exp(noise(rng, prompts, 0.1, correlation) + rng.normal(rng.normal(0, spread), 0.1, prompts))
        )
        right = rng.random(prompts) < skill + accuracy_gain
        records += [
            RequestRecord(f"p{index}", repeat, f"hash {index}", None, float(right[index]), float(latencies[index]))
            for index in range(prompts)
        ]
    return records


def evaluation(right, problems=200, failed=(), reward=1.0, failed_reward=None):
    """The rows of an evaluation in which the problems numbered in `right` get `reward`, and the others one less."""
    return [
        {"prompt_index": n, "messages": [{"role": "user", "content": f"q{n}"}], "answer": "a"}
        | ({"reward": failed_reward, "failure": "timeout"} if n in failed else {"reward": reward - (n not in right)})
        for n in range(problems)
    ]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(vars(row) if dataclasses.is_dataclass(row) else row) + "\n" for row in rows))


def write_run(
    root,
    settings,
    rows=(),
    files=None,
    status="succeeded",
    environment=ENVIRONMENT,
    summary=None,
    error="It broke.",
    **spec_fields,
):
    """`files` maps a path in the folder to an object or to a list of lines. Without a `status` it is unfinished."""
    fields = {"id": root.name, "key": "tiny-bf16-h100-vllm", "scenario": "rl", "model": "org/tiny", "name": "first"}
    fields |= {"precision": "bf16", "framework": "vllm", "gpus": 1, "nodes": 1, "provenance": copy.deepcopy(PROVENANCE)}
    settings = {"data": {"path": "prompts.jsonl"}, "steps": len(rows), "seed": 0} | settings
    spec, folder = JobSpec(settings=settings, **fields | spec_fields), RunFolder(root)
    write_lines(folder.metrics, rows)
    folder.spec.write_text(json.dumps(vars(spec)))
    for name, content in (files or {}).items():
        (write_json if isinstance(content, dict) else write_lines)(root / name, content)
    if status:
        folder.result.write_text(
            json.dumps(vars(JobResult(status, None if status == "succeeded" else error, summary or {})))
        )
        write_run_manifest(spec, folder, ["python"], int(status != "succeeded"), environment)
    return root


def kernel_pair(root, steps=24, settings=None, fixed=None, edit=lambda native, fused: None, **candidate):
    """Two folders that pass the kernel gate, unless `edit` changes their rows or `candidate` the second one."""
    settings, rows = settings or {}, (step_rows(steps, fused=False), step_rows(steps))
    edit(*rows)
    files, tag = {"fixed-samples.json": fixed or fixed_samples()}, "".join(f"-{value}" for value in settings.values())
    return [
        write_run(root / f"native{tag}", settings | {"logp": "native"}, rows[0], files),
        write_run(root / f"fused{tag}", settings | {"logp": "fused"}, rows[1], **{"files": files} | candidate),
    ]
