"""Builds the flags of `vllm serve` for training, as opposed to serving."""

from __future__ import annotations

import torch

from rollcall.spec.eval_sets import longest_sequence
from rollcall.spec.settings import RlSettings

CONTROL_ROUTES_ON = {"VLLM_SERVER_DEV_MODE": "1"}


def rollout_arguments(settings: RlSettings, dtype: torch.dtype, number: int, sleeps: bool = False) -> list[str]:
    """Gives the flags of the job's engine `number`. The user's come last, where vLLM lets them override ours."""
    return [
        *("--dtype", str(dtype).removeprefix("torch.")),
        *("--max-model-len", str(longest_sequence(settings))),
        *("--gpu-memory-utilization", str(settings.rollout.gpu_memory_utilization)),
        *("--tensor-parallel-size", str(settings.rollout_tp)),
        *("--distributed-executor-backend", "mp"),  # on one GPU too: the scheduler and the worker then each have a core
        *("--seed", str((settings.seed * 1000 + number) % 2**32)),  # vLLM seeds NumPy, which takes 32 bits
        *("--logprobs-mode", "processed_logprobs"),  # after temperature, as the trainer computes them
        *("--generation-config", "vllm"),
        *("--worker-extension-cls", "rollcall_runner.rollout.vllm.worker.WeightReceiver"),
        "--disable-uvicorn-access-log",
        *(["--enforce-eager"] if settings.rollout.enforce_eager else []),
        *(["--enable-sleep-mode"] if sleeps else []),
        *(["--enable-return-routed-experts"] if settings.routing_replay else []),
        *settings.rollout.extra_args,
    ]
