"""Builds the flags of `vllm serve` for training, as opposed to serving."""

from __future__ import annotations

import torch

from rollcall.spec.eval_sets import longest_sequence
from rollcall.spec.settings import RlSettings
from rollcall_runner.rollout.vllm.front_end import PYTHONS_FLAGS


def rollout_arguments(settings: RlSettings, dtype: torch.dtype, number: int, sleeps: bool = False) -> list[str]:
    return [*PYTHONS_FLAGS, *engine_arguments(settings, dtype, number, sleeps)]


def loading_arguments(settings: RlSettings) -> list[str]:
    """Returns flags that skip loading the weights, where the first sync replaces them all.

    A job without steps has no sync, and no sync reaches a draft model.
    """
    has_draft = any(word.startswith(("--spec", "-sc")) for word in settings.rollout.extra_args)
    return ["--load-format", "dummy"] if settings.steps and not has_draft else []


def engine_arguments(settings: RlSettings, dtype: torch.dtype, number: int, sleeps: bool) -> list[str]:
    """Gives the flags of the job's engine `number`. The user's come last, where vLLM lets them override ours."""
    return [
        *("--dtype", str(dtype).removeprefix("torch.")),
        *("--max-model-len", str(longest_sequence(settings))),
        *("--gpu-memory-utilization", str(settings.rollout.gpu_memory_utilization)),
        *("--tensor-parallel-size", str(settings.rollout_tp)),
        *("--distributed-executor-backend", "mp"),  # on one GPU too: the scheduler and the worker then each have a core
        *("--seed", str((settings.seed * 1000 + number) % 2**32)),  # vLLM seeds NumPy, which takes 32 bits
        *("--logprobs-mode", "processed_logprobs"),  # after temperature, as the trainer computes them
        *("--worker-extension-cls", "rollcall_runner.rollout.vllm.worker.WeightReceiver"),
        *(["--enforce-eager"] if settings.rollout.enforce_eager else []),
        *(["--enable-sleep-mode"] if sleeps else []),
        *(["--enable-return-routed-experts"] if settings.routing_replay else []),
        *settings.rollout.extra_args,
    ]
