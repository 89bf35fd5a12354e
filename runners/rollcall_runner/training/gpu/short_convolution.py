# mypy: disable-error-code="no-untyped-def"
"""Implements what lies between a delta net's projection and its rule: a causal convolution, SiLU and unit lengths.

A program takes one part of a key head's columns. A part is as wide as a key: the query, the key, then values and gates.
The four taps are spelt out: as an axis of a tile they are spread over warps, which then meet for every sum.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS, _PROGRAMS = 4, 128  # in a tile; and for each part, each of which sums the taps' gradient in a fixed order
_LAUNCH = {"num_warps": 1}


def takes(taps: Tensor, sections: tuple[int, ...]) -> bool:
    return taps.shape[2] == 4 and sections[0].bit_count() == 1 and not sections[2] % sections[0]


class ShortConvolution(torch.autograd.Function):
    """Turns [tokens, key heads, sections] into queries, keys, values, gates, and the last two sections as they are."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, positions: Tensor, taps: Tensor, sections: tuple[int, ...]) -> Any:
        (tokens, heads, width), size = mixed.shape, sections[0]
        ctx.save_for_backward(mixed := mixed.contiguous(), positions, taps := taps.permute(2, 1, 0).contiguous())
        ctx.shape = heads, width, size, sections[2] // size, _TOKENS
        ctx.grid = triton.cdiv(tokens, _TOKENS), heads, sum(sections[:4]) // size
        outputs = [mixed.new_empty(tokens, heads, each) for each in sections[:4]]
        _convolve[ctx.grid](mixed, positions, taps, *outputs, tokens, *ctx.shape, **_LAUNCH)
        return *outputs, mixed[..., sum(sections[:4]) :].clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        mixed, positions, taps = ctx.saved_tensors
        (tokens, heads, _), (*of_parts, of_gate, of_rest) = mixed.shape, (each.contiguous() for each in upstream)
        of_sums, of_mixed = mixed.new_empty(tokens, taps.shape[2]), torch.empty_like(mixed)
        of_taps = taps.new_empty(_PROGRAMS, *taps.shape, dtype=torch.float32)
        _to_sums[_PROGRAMS, heads, 2 + ctx.shape[3]](
            mixed, positions, taps, *of_parts, of_sums, of_taps, tokens, *ctx.shape, **_LAUNCH
        )
        _to_inputs[ctx.grid](of_sums, positions, taps, of_gate, of_mixed, tokens, *ctx.shape, **_LAUNCH)
        of_mixed[..., -of_rest.shape[2] :] = of_rest
        return of_mixed, None, of_taps.sum(0).to(taps.dtype).permute(2, 1, 0), None


@triton.jit
def _own_part(queries, keys, values, gates, rows, HEADS: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr):
    """Points at this program's columns of these rows, in whichever of the four tensors has them."""
    head, part = tl.program_id(1), tl.program_id(2)
    tensor, parts, place = queries, 1, 0
    if part == 1:
        tensor = keys
    if part > 1:
        tensor, parts, place = values, VALUES, (part - 2) % VALUES
    if part > 1 + VALUES:
        tensor = gates
    return tensor + ((rows[:, None] * HEADS + head) * parts + place) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _channels(SIZE: tl.constexpr, VALUES: tl.constexpr):
    return (tl.program_id(1) * (2 + VALUES) + tl.program_id(2)) * SIZE + tl.arange(0, SIZE)


@triton.jit
def _in_mixed(mixed, rows, HEADS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr):
    return mixed + (rows[:, None] * HEADS + tl.program_id(1)) * WIDTH + tl.program_id(2) * SIZE + tl.arange(0, SIZE)


@triton.jit
def _weights(taps, HEADS: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr):
    """Loads the taps' weights, from that of the token itself back to that of the third before it."""
    own, count = taps + _channels(SIZE, VALUES)[None, :], HEADS * (2 + VALUES) * SIZE
    w0, w1, w2, w3 = tl.load(own + 3 * count), tl.load(own + 2 * count), tl.load(own + count), tl.load(own)
    return w0.to(tl.float32), w1.to(tl.float32), w2.to(tl.float32), w3.to(tl.float32)


@triton.jit
def _history(own, positions, rows, tokens, PITCH: tl.constexpr):
    """Loads what each tap sees, which is nothing before the start of a run."""
    at = tl.load(positions + rows, rows < tokens, -1)[:, None]
    x0, x1 = tl.load(own, at >= 0, 0), tl.load(own - PITCH, at >= 1, 0)
    x2, x3 = tl.load(own - 2 * PITCH, at >= 2, 0), tl.load(own - 3 * PITCH, at >= 3, 0)
    return x0.to(tl.float32), x1.to(tl.float32), x2.to(tl.float32), x3.to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    mixed, positions, taps, queries, keys, values, gates, tokens,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    own, is_real = _in_mixed(mixed, rows, HEADS, WIDTH, SIZE), (rows < tokens)[:, None]
    if tl.program_id(2) > 1 + VALUES:
        result = tl.load(own, is_real).to(tl.float32)
    else:
        x0, x1, x2, x3 = _history(own, positions, rows, tokens, HEADS * WIDTH)
        w0, w1, w2, w3 = _weights(taps, HEADS, SIZE, VALUES)
        sums = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        result = sums * tl.sigmoid(sums)
        if tl.program_id(2) < 2:
            result *= tl.rsqrt(tl.sum(result * result, 1) + 1e-6)[:, None]
    tl.store(_own_part(queries, keys, values, gates, rows, HEADS, SIZE, VALUES), result, is_real)


@triton.jit(do_not_specialize=["tokens"])
def _to_sums(
    mixed, positions, taps, of_queries, of_keys, of_values, of_sums, of_taps, tokens,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    w0, w1, w2, w3 = _weights(taps, HEADS, SIZE, VALUES)
    channels, count = _channels(SIZE, VALUES), HEADS * (2 + VALUES) * SIZE
    zeros = tl.zeros([TOKENS, SIZE], tl.float32)
    of_w0, of_w1, of_w2, of_w3 = zeros, zeros, zeros, zeros
    for first in range(tl.program_id(0) * TOKENS, tokens, tl.num_programs(0) * TOKENS):
        rows = tl.cast(first, tl.int64) + tl.arange(0, TOKENS)
        x0, x1, x2, x3 = _history(_in_mixed(mixed, rows, HEADS, WIDTH, SIZE), positions, rows, tokens, HEADS * WIDTH)
        at, is_real = _own_part(of_queries, of_keys, of_values, of_values, rows, HEADS, SIZE, VALUES), rows < tokens
        gradient, sums = tl.load(at, is_real[:, None], 0).to(tl.float32), x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        share = tl.sigmoid(sums)
        if tl.program_id(2) < 2:
            inverse = tl.rsqrt(tl.sum(sums * share * sums * share, 1) + 1e-6)[:, None]
            unit = sums * share * inverse
            gradient = (gradient - unit * tl.sum(gradient * unit, 1)[:, None]) * inverse
        gradient *= share * (1 + sums * (1 - share))
        of_w0, of_w1 = of_w0 + x0 * gradient, of_w1 + x1 * gradient
        of_w2, of_w3 = of_w2 + x2 * gradient, of_w3 + x3 * gradient
        tl.store(of_sums + rows[:, None] * count + channels, gradient, is_real[:, None])
    own = of_taps + 4 * tl.program_id(0) * count + channels
    tl.store(own + 3 * count, tl.sum(of_w0, 0))
    tl.store(own + 2 * count, tl.sum(of_w1, 0))
    tl.store(own + count, tl.sum(of_w2, 0))
    tl.store(own, tl.sum(of_w3, 0))


@triton.jit
def _of_reader(of_sums, positions, rows, tokens, COUNT: tl.constexpr, AHEAD: tl.constexpr):
    """Loads the gradient of the sum that is so many tokens ahead, if it is in the same run."""
    has_seen = tl.load(positions + rows + AHEAD, rows + AHEAD < tokens, -1) >= AHEAD
    return tl.load(of_sums + (rows + AHEAD)[:, None] * COUNT, has_seen[:, None], 0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _to_inputs(
    of_sums, positions, taps, of_gates, of_mixed, tokens,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    is_real = (rows < tokens)[:, None]
    if tl.program_id(2) > 1 + VALUES:
        at = _own_part(of_gates, of_gates, of_gates, of_gates, rows, HEADS, SIZE, VALUES)
        gradient = tl.load(at, is_real).to(tl.float32)
    else:
        weights, own = _weights(taps, HEADS, SIZE, VALUES), of_sums + _channels(SIZE, VALUES)[None, :]
        gradient = tl.zeros([TOKENS, SIZE], tl.float32)
        for ahead in tl.static_range(4):
            gradient += weights[ahead] * _of_reader(own, positions, rows, tokens, HEADS * (2 + VALUES) * SIZE, ahead)
    tl.store(_in_mixed(of_mixed, rows, HEADS, WIDTH, SIZE), gradient, is_real)
