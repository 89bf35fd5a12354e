# mypy: disable-error-code="no-untyped-def"
"""Computes log-probs of so few tokens that the host's launches decide the time: five kernels in place of eighteen.

cuBLAS writes fp32 logits, so the log-probs are as exact as the fused kernel's. The gradient is as exact as eager's.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollcall_kernels.backward import product
from rollcall_kernels.forward import device_of
from rollcall_kernels.state import ceil_div
from rollcall_kernels.triton_rows import BAD_TARGET, IGNORED_TARGET
from rollcall_kernels.triton_tile import HUGE

_BLOCK = 8192


def logp_of_few(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, keep: bool) -> Tensor:
    with device_of(hidden):
        given = hidden, weight, targets, 1 / temperature
        return _Logp.apply(*given) if keep else _score(*given, None)[0]


def _score(hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, sums: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, vocab = hidden.shape[0], weight.shape[0]
    logits, logp = hidden.new_empty(tokens, vocab, dtype=torch.float32), hidden.new_empty(tokens, dtype=torch.float32)
    product(hidden, weight.T, logits, add=False)
    _logp_of_row[(tokens,)](logits, targets, logp, sums, scale, vocab, _BLOCK, num_warps=8)
    return logp, logits


class _Logp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float) -> Tensor:
        sums = hidden.new_empty(hidden.shape[0], 2, dtype=torch.float32)
        logp, logits = _score(hidden, weight, targets, scale, sums)
        ctx.save_for_backward(hidden, weight, targets, logits, sums)
        ctx.scale = scale
        return logp

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, logits, sums = ctx.saved_tensors
        (tokens, vocab), grads = logits.shape, torch.empty_like(logits, dtype=hidden.dtype)
        _grads_of_row[(ceil_div(vocab, _BLOCK), tokens)](
            logits, targets, sums, upstream.contiguous(), grads, ctx.scale, vocab, _BLOCK, num_warps=8
        )
        of_hidden = torch.mm(grads, weight, out=torch.empty_like(hidden)) if ctx.needs_input_grad[0] else None
        of_weight = torch.mm(grads.T, hidden, out=torch.empty_like(weight)) if ctx.needs_input_grad[1] else None
        return of_hidden, of_weight, None, None


@triton.jit(do_not_specialize_on_alignment=["targets"], debug=True)
def _logp_of_row(logits, targets, logp, sums, scale, V: tl.constexpr, BLOCK: tl.constexpr):
    """Also gives the row's log-sum-exp, and 1 − p. The target is kept out of the sum, as in `state`."""
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * V, tl.load(targets + token)
    is_scored = (target >= 0) & (target < V)
    tl.device_assert(is_scored | (target == IGNORED_TARGET), BAD_TARGET)
    top, total = -HUGE, 0.0
    for first in range(0, V, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        others = tl.where(columns == target, -float("inf"), tl.load(row + columns, columns < V, -float("inf")) * scale)
        new_top = tl.maximum(top, tl.max(others))
        total, top = total * tl.exp(top - new_top) + tl.sum(tl.exp(others - new_top)), new_top
    own = tl.load(row + target, is_scored, 0.0) * scale
    odds = own - top - tl.log(total)
    small = tl.exp(-tl.abs(odds))
    log1p = tl.where(1 + small == 1, small, tl.log(1 + small) * small / ((1 + small) - 1))
    result = tl.minimum(odds, 0.0) - log1p
    tl.store(logp + token, tl.where(is_scored, result, 0.0))
    if sums is not None:
        tl.store(sums + 2 * token, own - result)
        tl.store(sums + 2 * token + 1, tl.where(odds > 0, small, 1.0) / (1 + small))


@triton.jit(do_not_specialize_on_alignment=["targets", "upstream"])
def _grads_of_row(logits, targets, sums, upstream, grads, scale, V: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target, at = tl.load(targets + token), token * V + columns
    chances = tl.exp(tl.load(logits + at, columns < V, 0.0) * scale - tl.load(sums + 2 * token))
    values = tl.where(columns == target, tl.load(sums + 2 * token + 1), -chances) * (tl.load(upstream + token) * scale)
    tl.store(grads + at, tl.where(target >= 0, values, 0.0).to(grads.dtype.element_ty), columns < V)
