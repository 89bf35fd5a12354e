# mypy: disable-error-code="no-untyped-def"
"""Implements the per-token Triton kernels that run before and after the matrix products. None uses atomics."""

import triton
import triton.language as tl

from rollcall_kernels import state
from rollcall_kernels.triton_tile import FLOOR, HEADROOM, HUGE, LN_2, LOG2_E

IGNORED_TARGET = tl.constexpr(state.IGNORED_TARGET)
BAD_TARGET = tl.constexpr(state.BAD_TARGET)


@triton.jit
def _token_of(rows, row):
    token = row
    if rows is not None:
        token = tl.load(rows + row)
    return token.to(tl.int64)


@triton.jit(do_not_specialize=["start", "vocab"], do_not_specialize_on_alignment=["targets"], debug=True)
def target_logits(
    hidden, weight, bias, targets, logits, columns, start, vocab, inverse_temperature,
    D: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """Computes each target's logit and column. Without `debug`, Triton would drop the assertion."""
    token = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + token)
    column = target - start
    here = (column >= 0) & (column < vocab)
    if WHOLE:
        tl.device_assert(here | (target == IGNORED_TARGET), BAD_TARGET)
    products = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, D, BLOCK):
        depth = first + tl.arange(0, BLOCK)
        mask = (depth < D) & here
        left = tl.load(hidden + token * D + depth, mask, 0.0).to(tl.float32)
        products += left * tl.load(weight + column * D + depth, mask, 0.0).to(tl.float32)
    logit = tl.sum(products)
    if bias is not None:
        logit += tl.load(bias + column, here, 0.0).to(tl.float32)
    tl.store(logits + token, tl.where(target == IGNORED_TARGET, HUGE, logit * inverse_temperature))
    tl.store(columns + token, tl.where(here, column, -1).to(tl.int32))


@triton.jit(do_not_specialize=["tokens", "tiles"])
def merge_tiles(shifts, sums, moments, lse, entropy, tokens, tiles, BM: tl.constexpr, BT: tl.constexpr):
    """Computes each token's others_lse and others_entropy, from what `finish_tile` wrote for its tiles."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    top = tl.full((BM,), -2 * HUGE, tl.float32)
    total = tl.zeros((BM,), tl.float32)  # Σ exp2(z − top)
    moment = tl.zeros((BM,), tl.float32)  # Σ exp2(z − top) · (z − top)
    for first in range(0, tiles, BT):
        tile = first + tl.arange(0, BT)
        slots = tile.to(tl.int64)[:, None] * tokens + rows[None, :]
        mask = (tile < tiles)[:, None] & (rows < tokens)[None, :]
        part = tl.load(sums + slots, mask, 0.0)
        shift = tl.where(part == 0, -2 * HUGE, tl.load(shifts + slots, mask, 0.0))
        new_top = tl.maximum(top, tl.max(shift, 0))
        drop, drops = tl.maximum(top - new_top, FLOOR), tl.maximum(shift - new_top[None, :], FLOOR)
        if moments is not None:
            parts = tl.exp2(drops) * (tl.load(moments + slots, mask, 0.0) + drops * part)
            moment = tl.exp2(drop) * (moment + drop * total) + tl.sum(parts, 0)
        total = tl.exp2(drop) * total + tl.sum(tl.exp2(drops) * part, 0)
        top = new_top
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    tl.store(lse + rows, tl.where(empty, -float("inf"), (top + tl.log2(total)) * LN_2), rows < tokens)
    if moments is not None:
        tl.store(entropy + rows, (tl.log2(total) - moment / total) * LN_2, rows < tokens)


@triton.jit(do_not_specialize=["tokens", "tiles"])
def kept_to_grads(
    exps, shifts, hidden, rows, log_odds, others_lse, constant, linear, scales, scaled_hidden, tokens, tiles, pitch,
    D: tl.constexpr, BLOCK: tl.constexpr, BN: tl.constexpr, BT: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """Turns kept exponentials into gradients. Usually a row is left as it is, and only its factor is found.

    It is rewritten as the gradient itself if it has to move, if its tiles may differ in shift, or for the entropy.
    """
    row = tl.program_id(0).to(tl.int64)
    token = _token_of(rows, row)
    if token < 0:
        return
    odds, factor = tl.load(log_odds + token), tl.load(constant + token)
    scale = factor * tl.exp(tl.minimum(odds, 87.0))  # further up exp() overflows, and the factor is zero anyway
    if (token != row) | (odds < (1 - HEADROOM) * LN_2) | (NARROW or linear is not None):
        scale = 1.0
        lse = tl.load(others_lse + token) * LOG2_E
        for first in range(0, tiles, BT):
            tile = first + tl.arange(0, BT)
            offsets = tile[:, None] * BN + tl.arange(0, BN)[None, :]
            shift = tl.load(shifts + tile.to(tl.int64) * tokens + token, tile < tiles, 0.0)
            q = tl.load(exps + token * pitch + offsets, offsets < pitch, 0.0).to(tl.float32)
            q *= tl.exp2(tl.minimum(shift - lse, 126.0))[:, None]
            grads = q * factor
            if linear is not None:
                grads += q * tl.maximum(tl.log2(q), FLOOR) * (tl.load(linear + token) * LN_2)
            tl.store(exps + row * pitch + offsets, grads.to(exps.dtype.element_ty), offsets < pitch)
    tl.store(scales + row, scale)
    for first in range(0, D, BLOCK):
        depth = first + tl.arange(0, BLOCK)
        values = tl.load(hidden + token * D + depth, depth < D).to(tl.float32) * scale
        tl.store(scaled_hidden + row * D + depth, values.to(scaled_hidden.dtype.element_ty), depth < D)


@triton.jit
def finish_hidden_grad(others, scales, weight, target_grads, columns, rows, out, D: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token, depth = _token_of(rows, row), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(others + row * D + depth, depth < D)
    if scales is not None:
        grad *= tl.load(scales + row)
    column = tl.load(columns + token).to(tl.int64)
    target_row = tl.load(weight + column * D + depth, (depth < D) & (column >= 0), 0.0).to(tl.float32)
    grad += tl.load(target_grads + token) * target_row
    tl.store(out + token * D + depth, grad.to(out.dtype.element_ty), depth < D)


@triton.jit(do_not_specialize=["count"])
def add_target_grads(
    inputs, target_grads, sorted_columns, order, out, count, D: tl.constexpr, BLOCK: tl.constexpr, BR: tl.constexpr
):  # fmt: skip
    """Adds the targets' gradients by column. The first token of each run of equal columns sums the whole run."""
    first = tl.program_id(0)
    column = tl.load(sorted_columns + first)
    if (column >= 0) & (column != tl.load(sorted_columns + first - 1, first > 0, -1)):
        depth = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        terms = tl.zeros((BR, BLOCK), tl.float32)
        while tl.load(sorted_columns + first, first < count, -1) == column:
            places = first + tl.arange(0, BR)
            in_run = tl.load(sorted_columns + places, places < count, -1) == column
            token = tl.load(order + places, in_run, 0)
            pointers = inputs + token[:, None] * D + depth[None, :]
            values = tl.load(pointers, in_run[:, None] & (depth < D)[None, :], 0.0).to(tl.float32)
            terms += values * tl.load(target_grads + token, in_run, 0.0)[:, None]
            first += BR
        destination = out + column.to(tl.int64) * D + depth
        total = tl.load(destination, depth < D).to(tl.float32) + tl.sum(terms, 0)
        tl.store(destination, total.to(out.dtype.element_ty), depth < D)
