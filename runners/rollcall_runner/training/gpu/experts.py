# mypy: disable-error-code="no-untyped-def"
"""Implements two passes of a mixture of experts that PyTorch leaves to slow kernels. Both add in a fixed order."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import grouped_mm

_TILE: dict[str, int] = {"OUTPUTS": 128, "INPUTS": 128, "ROWS": 64, "num_warps": 4, "num_stages": 3}
_COLUMNS = 1024


class GroupedLinear(torch.autograd.Function):
    """Adds the weight's gradient to its `main_grad` in the GEMM, where PyTorch would write it and read it again."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Any, ends: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, weight, ends)
        ctx.total = weight.main_grad
        return grouped_mm(tokens, weight.transpose(1, 2), offs=ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight, ends = ctx.saved_tensors
        gradient, (experts, outputs, inputs) = gradient.contiguous(), weight.shape
        grid = triton.cdiv(inputs, _TILE["INPUTS"]), triton.cdiv(outputs, _TILE["OUTPUTS"]), experts
        _add_weight_gradient[grid](gradient, tokens.contiguous(), ends, ctx.total, outputs, inputs, **_TILE)
        return grouped_mm(gradient, weight, offs=ends), None, None


def sum_rows(rows: Tensor, rows_of_token: Tensor) -> Tensor:
    """Sums each token's rows in fp32, as `embedding_bag` does."""
    (tokens, count), width = rows_of_token.shape, rows.shape[1]
    sums, grid = rows.new_empty(tokens, width), (tokens, triton.cdiv(width, _COLUMNS))
    _sum_rows[grid](rows.contiguous(), rows_of_token, sums, width, count, _COLUMNS)
    return sums


@triton.jit
def _add_weight_gradient(
    gradient, tokens, ends, total, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    inputs, outputs = (
        tl.program_id(0) * INPUTS + tl.arange(0, INPUTS),
        tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS),
    )
    has_input, has_output, lanes = (inputs < WIDTH)[None, :], outputs < HEIGHT, tl.arange(0, ROWS)[:, None]
    left = gradient + start.to(tl.int64) * HEIGHT + (lanes * HEIGHT + outputs[None, :])
    right = tokens + start.to(tl.int64) * WIDTH + (lanes * WIDTH + inputs[None, :])
    product = tl.zeros([OUTPUTS, INPUTS], tl.float32)
    for first in range(start, end, ROWS):
        is_own = lanes < end - first
        of_outputs = tl.load(left, is_own & has_output[None, :], 0)
        product = tl.dot(tl.trans(of_outputs), tl.load(right, is_own & has_input, 0), product)
        left += ROWS * HEIGHT
        right += ROWS * WIDTH
    if end > start:
        at = total + expert.to(tl.int64) * HEIGHT * WIDTH + (outputs[:, None] * WIDTH + inputs[None, :])
        mask = has_output[:, None] & has_input
        tl.store(at, tl.load(at, mask).to(tl.float32) + product, mask)


@triton.jit
def _sum_rows(rows, rows_of_token, sums, WIDTH: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(COUNT):
        row = tl.load(rows_of_token + token * COUNT + choice)
        total += tl.load(rows + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(sums + token * WIDTH + columns, total, columns < WIDTH)
