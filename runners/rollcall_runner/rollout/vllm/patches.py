"""Runs inside vLLM 0.26 on a GPU, and changes what it has no flag for. A variable names the patches for a job."""

from __future__ import annotations

import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

VARIABLE = "ROLLCALL_VLLM_PATCHES"
QUICK_START, FP32_HEAD, SAMPLER, OWN_MEMORY = "quick-start", "fp32-head", "sampler", "own-memory"
DECODE_ATTENTION = "decode-attention"
PLAIN_SYNC = "plain-sync"  # On NVIDIA's GPUs, this release keeps plain layers' weights as a checkpoint has them.
ALWAYS = QUICK_START, FP32_HEAD, SAMPLER, DECODE_ATTENTION, PLAIN_SYNC
_UNTRACKED_BYTES = 2**29  # kernels, cuBLAS's handles and CUDA graphs, which PyTorch's peak does not count
_inherited: list[Callable[[], Any]] = []


def patch_server() -> None:
    """Has a fork look at the model's class, where vLLM would start a Python that imports everything again."""
    if is_wanted(QUICK_START):
        vars(importlib.import_module("vllm.model_executor.models.registry"))["_run_in_subprocess"] = in_a_fork


def in_a_fork(call: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _inherited.append, (call,)) as pool:
        return pool.submit(_call_inherited).result()


def patch_worker() -> None:
    if is_wanted(QUICK_START):
        _warm_up_what_a_job_uses()
    if is_wanted(FP32_HEAD):
        _keep_logits_in_fp32()
    if is_wanted(SAMPLER):
        _sample_in_one_pass()
    if is_wanted(DECODE_ATTENTION):
        _decode_with_our_attention()
    if is_wanted(OWN_MEMORY):
        _count_own_memory()


def is_wanted(name: str) -> bool:
    return name in os.environ.get(VARIABLE, "").split(",")


def _call_inherited() -> Any:
    return _inherited[0]()


def _warm_up_what_a_job_uses() -> None:
    """Compiles no kernels for penalties or top-k, and prepares Inductor only if something is compiled later."""
    from vllm import SamplingParams
    from vllm.compilation import compiler_interface

    SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(temperature=0.9, logprobs=0))
    compiler_interface.trigger_inductor_lazy_init = lambda _: None


def _keep_logits_in_fp32() -> None:
    """Does what `--hf-overrides` would, which the Rust front end refuses. A `head_dtype` of the user's still holds."""
    import torch
    from vllm.config import model

    theirs = model._get_head_dtype

    def head_dtype(config: Any, **given: Any) -> Any:
        return theirs(config, **given) if getattr(config, "head_dtype", None) else torch.float32

    model._get_head_dtype = head_dtype


def _sample_in_one_pass() -> None:
    """Replaces the last steps of the second model runner's sampler. Each token's rank, which no job reads, is 1."""
    import torch
    from vllm.v1.outputs import LogprobsTensors
    from vllm.v1.worker.gpu.sample import sampler

    from rollcall_runner.rollout.vllm.sampler import draw, logprobs_of

    gumbel_sample, top_scores = sampler.gumbel_sample, sampler.compute_topk_scores

    def sample(*given: Any, **options: Any) -> Any:
        return gumbel_sample(*given, **options) if any(options.values()) else draw(*given)

    def scores(logits: Any, count: int, tokens: Any, starts: Any, **options: Any) -> Any:
        if count or starts or options["max_per_req_token_ids"] or options["logits_mode"]:
            return top_scores(logits, count, tokens, starts, **options)
        return LogprobsTensors(tokens[:, None], logprobs_of(logits, tokens), torch.ones_like(tokens))

    sampler.gumbel_sample, sampler.compute_topk_scores = sample, scores


def _decode_with_our_attention() -> None:
    """Replaces FlashAttention 3 in the CUDA graphs of steps that only decode, for layers of plain attention."""
    from vllm.config import CUDAGraphMode, get_current_vllm_config
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    from rollcall_runner.rollout.vllm.decode_attention import HEAD_SIZES, Plan, attend

    begin, theirs = FlashAttentionImpl.__init__, FlashAttentionImpl.forward
    # With `FULL`, a graph that was captured on one token a sequence is replayed on prefills too.
    modes = CUDAGraphMode.FULL_AND_PIECEWISE, CUDAGraphMode.FULL_DECODE_ONLY

    def __init__(impl: Any, *given: Any, **options: Any) -> None:
        begin(impl, *given, **options)
        config = get_current_vllm_config()
        choices = config.attention_config.backend, config.speculative_config, impl.alibi_slopes, impl.sinks
        impl.rollcall_graphs = config.compilation_config  # vLLM settles the mode later
        impl.rollcall_is_plain = (
            all(each is None for each in choices)
            and not (impl.logits_soft_cap or impl.batch_invariant_enabled)
            and (impl.vllm_flash_attn_version, impl.attn_type, impl.sliding_window) == (3, "decoder", (-1, -1))
            and impl.dcp_world_size == 1
            and impl.head_size in HEAD_SIZES
            and impl.kv_cache_dtype == "auto"
        )

    def forward(impl: Any, layer: Any, query: Any, key: Any, value: Any, cache: Any, step: Any, **options: Any) -> Any:
        only_decodes = step and step.max_query_len == 1 and step.num_actual_tokens == len(step.seq_lens)
        if not (only_decodes and impl.rollcall_is_plain and impl.rollcall_graphs.cudagraph_mode in modes):
            return theirs(impl, layer, query, key, value, cache, step, **options)
        # The first layer plans in every pass, since a warm-up and then a capture may be given the same step.
        if vars(step).setdefault("rollcall_planner", impl) is impl:
            step.rollcall_plan = Plan.of(step.seq_lens, impl.num_kv_heads)
        attend(query[: len(step.seq_lens)], cache, step.block_table, step.rollcall_plan, impl.scale, options["output"])
        return options["output"]

    FlashAttentionImpl.__init__, FlashAttentionImpl.forward = __init__, forward


def _count_own_memory() -> None:
    """Sizes the KV cache without the GPU's free memory, from which the trainer takes meanwhile."""
    from vllm.v1.worker import gpu_worker

    profiling, available = gpu_worker.memory_profiling, gpu_worker.Worker.determine_available_memory
    requested = gpu_worker.request_memory

    def request_memory(snapshot: Any, cache: Any) -> Any:
        # With a fixed cache vLLM never takes its share, so the trainer may hold some of that by now.
        return cache.kv_cache_memory_bytes or requested(snapshot, cache)

    @contextmanager
    def memory_profiling(baseline: Any, **given: Any) -> Iterator[Any]:
        with profiling(baseline, **given) as found:
            yield found
        found.non_torch_increase, found.after_profile.free_memory = _UNTRACKED_BYTES, baseline.free_memory

    def determine_available_memory(worker: Any) -> Any:
        worker.model_runner.profile_cudagraph_memory = lambda: 0
        return available(worker)

    gpu_worker.request_memory, gpu_worker.memory_profiling = request_memory, memory_profiling
    gpu_worker.Worker.determine_available_memory = determine_available_memory
