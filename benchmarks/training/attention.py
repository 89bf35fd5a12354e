"""Times causal attention, forward and backward, on a Hopper GPU: Rollcall's kernels, and PyTorch's flash attention.

    python -m benchmarks.training.attention

A figure is the sum of the kernels' times under the profiler, so it leaves out the host.
"""

import json
import sys
from collections.abc import Callable
from unittest import mock

import torch
from benchmarks.training import workload

from rollcall_runner.training.gpu import attention
from rollcall_runner.training.model.attention_passes import Pass, Runs, flash_backward, flash_forward

REPEATS = 8
# the runs' lengths, query heads, key heads and head size
SHAPES = {
    "Qwen3-1.7B, mixed lengths": ([each.input_length for each in workload.mixed_lengths(16_384)], 16, 8, 128),
    "Qwen3-1.7B, long": ([8192] * 2, 16, 8, 128),
    "Qwen3-30B-A3B at tp 4": ([5120] * 4, 8, 1, 128),
    "SmolLM2-360M": ([250] * 64, 15, 5, 64),
}


def both_passes(lengths: list[int], heads: int, key_heads: int, size: int) -> Callable[[], object]:
    runs = Runs.of(0, lengths, torch.device("cuda"))
    counts, causal = (heads, heads, key_heads, key_heads), Pass(runs, runs, is_causal=True)
    gradient, *states = (torch.randn(sum(lengths), count, size, device="cuda").bfloat16() for count in counts)
    return lambda: flash_backward(gradient, *states, *flash_forward(*states, causal), causal)


def milliseconds(step: Callable[[], object]) -> float:
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPEATS):
            step()
        torch.cuda.synchronize()
    return round(sum(event.device_time_total for event in profile.key_averages()) / REPEATS / 1000, 3)


if __name__ == "__main__":
    if not (torch.cuda.is_available() and attention.takes(torch.empty(1, 1, 64, device="cuda").bfloat16())):
        sys.exit("This benchmark needs an H100 or H200.")
    for name, shape in SHAPES.items():
        ours = milliseconds(step := both_passes(*shape))
        with mock.patch.object(attention, "takes", lambda _: False):
            print(json.dumps({"shape": name, "rollcall_ms": ours, "pytorch_ms": milliseconds(step)}))
