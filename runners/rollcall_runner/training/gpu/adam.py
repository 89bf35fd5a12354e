# mypy: disable-error-code="no-untyped-def"
"""Clips the gradients, makes Adam's update and rounds the new weights to bf16 in one pass over their memory.

Without Transformer Engine, Megatron takes five passes, and waits for the GPU once for each parameter.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
from torch import Tensor

_BLOCK, _PROGRAMS = 1024, 1024  # the latter for each tensor
Row = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # gradient, master weights, both moments, and the bf16 weights


@torch.no_grad()
def clipped_step(chained: Any, max_norm: float) -> float:
    """Does what Megatron's `step` does, but leaves the gradients unclipped. Returns their norm."""
    chained.prepare_grads()
    norm = math.hypot(*map(_norm, chained.chained_optimizers))
    scale = min(max_norm / (norm + 1e-6), 1.0) if max_norm > 0 else 1.0
    for part in chained.chained_optimizers:
        groups, states = part.optimizer.param_groups, part.optimizer.state
        rows: list[list[Row]] = [[] for _ in groups]
        for parameter, (group, place) in part.model_param_group_index_map.items():
            master, own = groups[group]["params"][place], part._get_model_param_range_map(parameter)["param"]
            state, weights = states[master], parameter.view(-1)[own.start : own.end]
            rows[group].append((master.grad, master, state["exp_avg"], state["exp_avg_sq"], weights))
        if counters := [state["step"] for state in states.values()]:
            torch._foreach_add_(counters, 1)
            count = int(counters[0])
            for group, its in zip(groups, rows, strict=True):
                update(its, group, count, scale)
        part.start_param_sync_for_bucket_group_subset()
    return norm


def _norm(part: Any) -> float:
    gradients = part.get_grads_for_grad_norm()
    norms = [torch.stack(torch._foreach_norm(gradients))] if gradients else []
    return float(get_grad_norm_fp32(norms, grad_stats_parallel_group=part.get_grad_stats_parallel_group()))


def update(rows: list[Row], group: dict[str, Any], count: int, scale: float) -> None:
    """Makes AdamW's update number `count` with a parameter group's settings, from the gradients times `scale`."""
    if not rows:
        return
    addresses = torch.tensor([[*(tensor.data_ptr() for tensor in row), len(row[0])] for row in rows])
    is_aligned, (first, second), lr = not (addresses[:, :5] % 16).any(), group["betas"], group["lr"]
    _update[len(rows) * _PROGRAMS,](
        addresses.to(rows[0][0].device), scale, 1 - first, second, 1 - second, 1 - lr * group["weight_decay"],
        lr / (1 - first**count), (1 - second**count) ** -0.5, group["eps"], 16 if is_aligned else 2, _BLOCK, _PROGRAMS,
        num_warps=8,
    )  # fmt: skip


@triton.jit
def _update(
    table, scale, first_rate, second_beta, second_rate, decay, step_size, correction, eps,
    ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    row, program = table + tl.program_id(0) // PROGRAMS * 6, tl.program_id(0) % PROGRAMS
    tensors = (
        tl.multiple_of(tl.load(row).to(tl.pointer_type(tl.float32)), ALIGNMENT),
        tl.multiple_of(tl.load(row + 1).to(tl.pointer_type(tl.float32)), ALIGNMENT),
        tl.multiple_of(tl.load(row + 2).to(tl.pointer_type(tl.float32)), ALIGNMENT),
        tl.multiple_of(tl.load(row + 3).to(tl.pointer_type(tl.float32)), ALIGNMENT),
        tl.multiple_of(tl.load(row + 4).to(tl.pointer_type(tl.bfloat16)), ALIGNMENT),
    )
    rates, size = (scale, first_rate, second_beta, second_rate, decay, step_size, correction, eps), tl.load(row + 5)
    for block in range(program.to(tl.int64), size // BLOCK, PROGRAMS):  # with no mask, the loads are 16 bytes wide
        _update_block(tensors, rates, block * BLOCK + tl.arange(0, BLOCK), None)
    if program == PROGRAMS - 1:
        rest = size // BLOCK * BLOCK + tl.arange(0, BLOCK)
        _update_block(tensors, rates, rest, rest < size)


@triton.jit
def _update_block(tensors, rates, at, mask):
    gradients, masters, means, squares, weights = tensors
    scale, first_rate, second_beta, second_rate, decay, step_size, correction, eps = rates
    gradient, master = tl.load(gradients + at, mask) * scale, tl.load(masters + at, mask)
    mean, square = tl.load(means + at, mask), tl.load(squares + at, mask)
    mean += first_rate * (gradient - mean)
    square = second_beta * square + second_rate * gradient * gradient
    master = master * decay - step_size * mean / (tl.sqrt_rn(square) * correction + eps)
    tl.store(means + at, mean, mask)
    tl.store(squares + at, square, mask)
    tl.store(masters + at, master, mask)
    tl.store(weights + at, master.to(tl.bfloat16), mask)
