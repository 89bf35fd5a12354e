"""How `vllm serve` is started for training, as opposed to serving."""

from __future__ import annotations

from dataclasses import dataclass

import torch

CONTROL_ROUTES_ON = {"VLLM_SERVER_DEV_MODE": "1"}


@dataclass(frozen=True)
class ServerOptions:
    gpu_memory_utilization: float
    enforce_eager: bool
    extra_args: list[str]
    max_prompt_len: int
    max_response_len: int
    seed: int
    rollout_tp: int
    routing_replay: bool
    sleeps: bool


def rollout_arguments(options: ServerOptions, dtype: torch.dtype, number: int) -> list[str]:
    """Of the job's engine `number`. The user's come last, where vLLM lets them override ours, in either spelling."""
    return [
        *("--dtype", str(dtype).removeprefix("torch.")),
        *("--max-model-len", str(options.max_prompt_len + options.max_response_len)),
        *("--gpu-memory-utilization", str(options.gpu_memory_utilization)),
        *("--tensor-parallel-size", str(options.rollout_tp)),
        *("--distributed-executor-backend", "mp"),  # on one GPU too: the scheduler and the worker then each have a core
        *("--seed", str(options.seed * 1000 + number)),
        *("--logprobs-mode", "processed_logprobs"),  # after temperature, as the trainer computes them
        *("--generation-config", "vllm"),
        *("--worker-extension-cls", "rollcall_runner.rollout.vllm_worker.WeightReceiver"),
        "--disable-uvicorn-access-log",
        *(["--enforce-eager"] if options.enforce_eager else []),
        *(["--enable-sleep-mode"] if options.sleeps else []),
        *(["--enable-return-routed-experts"] if options.routing_replay else []),
        *options.extra_args,
    ]
