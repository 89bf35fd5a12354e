# mypy: disable-error-code="no-untyped-def"
"""Clips the gradients, makes Adam's update and rounds the new weights to bf16 in one pass over their memory.

Without Transformer Engine, Megatron takes five passes, and waits for the GPU once for each parameter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor

_BLOCK, _PROGRAMS = 1024, 1024  # the latter for each tensor
Row = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # gradient, master weights, both moments, and the bf16 weights


class FusedAdam:
    """Takes the place of `step` in Megatron's chained optimizer, but leaves the gradients unclipped."""

    def __init__(self, chained: Any) -> None:
        self._parts = [(part, list(_shards(part))) for part in chained.chained_optimizers]
        self._counted = [_joined([each.gradient for each in its if each.is_counted]) for _, its in self._parts]

    @torch.no_grad()
    def step(self, norm: float, max_norm: float) -> None:
        scale = min(max_norm / (norm + 1e-6), 1.0) if max_norm > 0 else 1.0
        for part, shards in self._parts:
            if shards:
                _step(part.optimizer, shards, scale)
            if part.data_parallel_group.size() > 1:
                part.start_param_sync_for_bucket_group_subset()

    def norm(self) -> float:
        totals = []
        for (part, _), counted in zip(self._parts, self._counted, strict=True):
            norms = [torch.stack(torch._foreach_norm(counted, 2, torch.float32))] if counted else []
            totals.append(get_grad_norm_fp32(norms, grad_stats_parallel_group=part.get_grad_stats_parallel_group()))
        return math.hypot(*totals)


class _Shard(NamedTuple):
    """Holds this rank's share of a parameter. The views outlast offloading, which resizes their storage in place."""

    group: int
    master: Tensor
    gradient: Tensor
    weights: Tensor
    is_counted: bool  # in the norm, which takes only one of a parameter's copies


def _shards(part: Any) -> Iterator[_Shard]:
    for parameter, (group, place) in part.model_param_group_index_map.items():
        master, span = part.optimizer.param_groups[group]["params"][place], part._get_model_param_range_map(parameter)
        own = slice(span["param"].start, span["param"].end)
        is_first_copy = param_is_not_tensor_parallel_duplicate(master, part.tp_group, part.expert_tp_group)
        is_counted = is_first_copy and param_is_not_shared(master)
        yield _Shard(group, master, parameter.main_grad.view(-1)[own], parameter.data.view(-1)[own], is_counted)


def _joined(views: list[Tensor]) -> list[Tensor]:
    """Joins views that follow each other in one buffer, since each costs the host time while the GPU waits."""
    runs: list[Tensor] = []
    for view in sorted(views, key=Tensor.data_ptr):
        if runs and runs[-1]._base is view._base and runs[-1].data_ptr() + runs[-1].nbytes == view.data_ptr():
            view = (last := runs.pop()).as_strided([len(last) + len(view)], [1])
        runs.append(view)
    return runs


def _step(adam: Any, shards: list[_Shard], scale: float) -> None:
    rows: list[list[Row]] = [[] for _ in adam.param_groups]
    counters = []
    for group, master, gradient, weights, _ in shards:
        state = adam.state[master]
        rows[group].append((gradient, master, state["exp_avg"], state["exp_avg_sq"], weights))
        counters.append(state["step"])
    count = int(counters[0]) + 1
    for settings, its in zip(adam.param_groups, rows, strict=True):
        update(its, settings, count, scale)
    torch._foreach_add_(counters, 1)


def update(rows: list[Row], group: dict[str, Any], count: int, scale: float) -> None:
    """Makes AdamW's update number `count` with a parameter group's settings, from the gradients times `scale`."""
    if not rows:
        return
    addresses = torch.tensor([[*map(Tensor.data_ptr, row), row[0].numel()] for row in rows])
    table, gradients = addresses.to(rows[0][0].device, non_blocking=True), rows[0][0]
    is_aligned, (first, second), lr = not (addresses[:, :5] % 16).any(), group["betas"], group["lr"]
    _update[len(rows) * _PROGRAMS,](
        table, gradients, scale, 1 - first, second, 1 - second, 1 - lr * group["weight_decay"],
        lr / (1 - first**count), (1 - second**count) ** -0.5, group["eps"], 16 if is_aligned else 2, _BLOCK, _PROGRAMS,
        num_warps=8,
    )  # fmt: skip


@triton.jit
def _update(
    table, like, scale, first_rate, second_beta, second_rate, decay, step_size, correction, eps,
    ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    row, program = table + tl.program_id(0) // PROGRAMS * 6, tl.program_id(0) % PROGRAMS
    tensors = (
        tl.multiple_of(tl.load(row).to(like.dtype), ALIGNMENT),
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
    gradient, master = tl.load(gradients + at, mask).to(tl.float32) * scale, tl.load(masters + at, mask)
    mean, square = tl.load(means + at, mask), tl.load(squares + at, mask)
    mean += first_rate * (gradient - mean)
    square = second_beta * square + second_rate * gradient * gradient
    master = master * decay - step_size * mean / (tl.sqrt_rn(square) * correction + eps)
    tl.store(means + at, mean, mask)
    tl.store(squares + at, square, mask)
    tl.store(masters + at, master, mask)
    tl.store(weights + at, master.to(tl.bfloat16), mask)
