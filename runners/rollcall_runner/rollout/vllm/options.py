"""Builds the flags of `vllm serve` for training, as opposed to serving."""

from __future__ import annotations

import re

import torch

from rollcall.fit.kv_cache import fixed_cache_bytes
from rollcall.fit.memory import Memory
from rollcall.spec.eval_sets import longest_sequence
from rollcall.spec.settings import RlSettings
from rollcall_runner.rollout.vllm.front_end import PYTHONS_FLAGS

_MOST_SEQUENCES = 1024  # vLLM's default on an H100
# vLLM's own 51 sizes end at 512, and each takes time at the start. A GEMM's tiles pad a batch as coarsely as these do.
_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 1025, 128))
_SETS_GRAPHS = re.compile(r"^-(cc|O|sc|-spec|-config)|cudagraph|compilation|optimization|performance|eager|num.seqs")


def rollout_arguments(settings: RlSettings, dtype: torch.dtype, number: int, sleeps: bool = False) -> list[str]:
    return [*PYTHONS_FLAGS, *engine_arguments(settings, dtype, number, sleeps)]


def loading_arguments(settings: RlSettings) -> list[str]:
    """Returns flags that skip loading the weights, where the first sync replaces them all.

    A job without steps has no sync, and no sync reaches a draft model.
    """
    has_draft = any(word.startswith(("--spec", "-sc")) for word in settings.rollout.extra_args)
    return ["--load-format", "dummy"] if settings.steps and not has_draft else []


def graph_arguments(settings: RlSettings) -> list[str]:
    if settings.rollout.enforce_eager or any(map(_SETS_GRAPHS.search, settings.rollout.extra_args)):
        return []
    return ["--cudagraph-capture-sizes", *map(str, _GRAPH_SIZES)]


def sequence_arguments(memory: Memory | None) -> list[str]:
    """Allows no more sequences than the cache has recurrent states for. With CUDA graphs, vLLM would not start."""
    if not (memory and (net := memory.model.family.delta_net)):
        return []
    needs = memory.engine_minimum()
    fixed = fixed_cache_bytes(memory.settings.rollout.extra_args)
    cache = fixed or memory.engine_share - needs["weights"] - needs["workspace"]
    # Each layer gives a sequence a page, which holds a delta net's two states and is padded to 16 tokens of attention.
    model, tp = memory.model, memory.settings.rollout_tp
    states = net.value_heads * net.key_size * net.value_size + net.key_heads * sum(net.sections[:3]) * net.taps
    state = 4 * model.layers * (states / tp + 16 * max(model.kv_heads // tp, 1) * model.head_size)
    return ["--max-num-seqs", str(max(1, int(cache / state)))] * (cache < _MOST_SEQUENCES * state)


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
