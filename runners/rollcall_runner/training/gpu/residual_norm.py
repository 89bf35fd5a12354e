# mypy: disable-error-code="no-untyped-def"
"""Implements RMSNorm beside its residual branch, so that the backward pass is one kernel in place of three."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 1024  # each sums the weight's gradient over its own tokens, in a fixed order


class NormAndResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(states, weight)
        ctx.eps = eps
        return torch.nn.functional.rms_norm(states, weight.shape, weight, eps), states

    @staticmethod
    def backward(ctx: Any, of_output: Tensor, of_residual: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        width, of_states = len(weight), states.new_empty(states.shape)
        block = triton.next_power_of_2(width)
        sums = weight.new_empty(_PROGRAMS, width, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        _backward[_PROGRAMS,](
            states.contiguous(), weight, of_output.contiguous(), of_residual.contiguous(), of_states, sums,
            states.numel() // width, ctx.eps, width, block, num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip
        return of_states, None if sums is None else sums.sum(0).to(weight.dtype), None


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    states, weight, of_output, of_residual, of_states, sums, tokens, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    mask, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
    scales = tl.load(weight + columns, mask, 0).to(tl.float32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        at = tl.cast(token, tl.int64) * WIDTH + columns
        row, gradient = tl.load(states + at, mask, 0).to(tl.float32), tl.load(of_output + at, mask, 0).to(tl.float32)
        passed_on = tl.load(of_residual + at, mask, 0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
        normed, scaled = row * inverse, gradient * scales
        total += gradient * normed
        tl.store(of_states + at, (scaled - normed * (tl.sum(scaled * normed) / WIDTH)) * inverse + passed_on, mask)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * WIDTH + columns, total, mask)
