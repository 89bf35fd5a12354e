"""Times one layer's attention in a step that only decodes: Rollcall's kernels, and vLLM 0.26's FlashAttention 3.

    python -m benchmarks.decode_attention

Both run in a CUDA graph, with vLLM's layout and settings, over several layers' caches so that none stays in L2.
Each plans a step once for all layers, which is not timed.
"""

import functools
import json
import random
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from rollcall_runner.rollout.vllm.decode_attention import Plan, attend

LAYERS, PAGE, LONGEST, SPLITS = 6, 16, 32_768, 32
_TAIL = sorted((90 + int(random.Random(seed).expovariate(1 / 512)) for seed in range(640)), reverse=True)
# the sequences' lengths, query heads, key heads and head size
SHAPES = {
    "Qwen3-0.6B, 256 of 350 tokens": ([350] * 256, 16, 8, 128),
    "Qwen3-0.6B, 256 of 150": ([150] * 256, 16, 8, 128),
    "Qwen3-0.6B, 640 in a long tail": (_TAIL, 16, 8, 128),
    "Qwen3-0.6B, 8 of 3,000": ([3000] * 8, 16, 8, 128),
    "Qwen3-8B, 63 of 500 and one of 32,000": ([500] * 63 + [32_000], 32, 8, 128),
    "Qwen3-8B, 32 of 8,000": ([8000] * 32, 32, 8, 128),
    "Qwen3-30B-A3B at tp 4, 128 of 4,000": ([4000] * 128, 8, 1, 128),
    "Qwen3-8B, one of 20,000": ([20_000], 32, 8, 128),
    "SmolLM2-360M, 512 of 200": ([200] * 512, 15, 5, 64),
}
Layer = Callable[[Tensor, Tensor], object]  # takes the cache and the output


def contenders(tokens: list[int], heads: int, key_heads: int, size: int) -> tuple[dict[str, Layer], Tensor, Tensor]:
    """Returns both, the layers' caches and an output."""
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_scheduler_metadata

    count, lengths = len(tokens), torch.tensor(tokens, dtype=torch.int32, device="cuda")
    is_used = torch.arange(0, LONGEST, PAGE, device="cuda") < lengths[:, None]
    pages = torch.zeros_like(is_used, dtype=torch.int32)
    pages[is_used] = torch.randperm(used := int(is_used.sum()), dtype=torch.int32, device="cuda")
    caches = torch.randn(LAYERS, used, PAGE, key_heads, 2 * size, dtype=torch.bfloat16, device="cuda").transpose(2, 3)
    query = torch.randn(count, heads, size, dtype=torch.bfloat16, device="cuda")
    starts = torch.arange(count + 1, dtype=torch.int32, device="cuda")
    both = {"cu_seqlens_q": starts, "max_seqlen_q": 1, "max_seqlen_k": LONGEST, "causal": True, "num_splits": SPLITS}
    shape = {"num_heads_q": heads, "num_heads_kv": key_heads, "headdim": size, "page_size": PAGE}
    ours, plan = Plan.of(lengths, key_heads), get_scheduler_metadata(count, cache_seqlens=lengths, **shape, **both)
    flash = functools.partial(flash_attn_varlen_func, seqused_k=lengths, block_table=pages, fa_version=3, **both)
    layers: dict[str, Layer] = {
        "rollcall": lambda cache, out: attend(query, cache, pages, ours, size**-0.5, out),
        "vllm": lambda cache, out: flash(query, *cache.transpose(1, 2).chunk(2, -1), out=out, scheduler_metadata=plan),
    }
    return layers, caches, torch.empty_like(query)


def microseconds(layer: Layer, caches: Tensor, output: Tensor, replays: int = 10) -> float:
    layer(caches[0], output)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for cache in caches:
            layer(cache, output)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return round(1000 * start.elapsed_time(end) / replays / len(caches), 1)


def compare(name: str) -> dict[str, object]:
    tokens, _, key_heads, size = SHAPES[name]
    layers, caches, output = contenders(*SHAPES[name])
    found = {each: (microseconds(layer, caches, output), output.float()) for each, layer in layers.items()}
    (ours, our_output), (theirs, their_output) = found.values()
    apart = float((our_output - their_output).norm() / their_output.norm())
    rate = 4 * sum(tokens) * key_heads * size / ours / 1e6
    return {"shape": name, "rollcall_us": ours, "vllm_us": theirs, "tb_per_s": round(rate, 2), "apart": round(apart, 5)}


if __name__ == "__main__":
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
        sys.exit("This benchmark needs an H100 or H200, and vLLM 0.26.")
    for each in SHAPES:
        print(json.dumps(compare(each)))
