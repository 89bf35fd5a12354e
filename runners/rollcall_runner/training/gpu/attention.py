# mypy: disable-error-code="no-untyped-def"
"""Implements flash attention over packed runs for Hopper, where PyTorch's kernel uses none of the newer instructions.

Tensors are [tokens, heads, head size], and log-sum-exps [heads, tokens]. Nothing uses atomics, so results repeat.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tiles(NamedTuple):
    own: int  # tokens whose results a program holds
    walked: int  # tokens of the other side that it reads at a time
    warps: int
    stages: int


class Side(NamedTuple):
    starts: Tensor  # of each run, and the last one's end
    longest: int


# These were the fastest of six on an H200, from 250 to 8,192 tokens a run. Two such programs share a processor.
FORWARD, TO_QUERIES, TO_KEYS = Tiles(64, 64, 4, 3), Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 3)
_ENOUGH_PROGRAMS = 1024
_LOG2_E = tl.constexpr(1.4426950408889634)


def takes(like: Tensor) -> bool:
    return like.is_cuda and like.dtype != torch.float32 and like.shape[2] in (64, 128) and _is_hopper(like.device)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def forward(
    query: Tensor, key: Tensor, value: Tensor, queries: Side, keys: Side, causal: bool
) -> tuple[Tensor, Tensor]:
    (tokens, heads, size), tiles = query.shape, FORWARD
    output, totals = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
    _forward[_grid(queries, heads, tiles)](
        query.contiguous(), key.contiguous(), value.contiguous(), output, totals, queries.starts, keys.starts, tokens,
        int(causal), heads, key.shape[1], size, *tiles[:2], num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return output, totals


def backward(
    gradient: Tensor, states: tuple[Tensor, ...], totals: Tensor, queries: Side, keys: Side, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the first three of `states`: the query, key, value and output."""
    gradient, totals, query, key, value, output = (each.contiguous() for each in (gradient, totals, *states))
    (tokens, heads, size), key_heads = query.shape, key.shape[1]
    to_query, means = torch.empty_like(query), torch.empty_like(totals)
    given = gradient, query, key, value, totals, means, queries.starts, keys.starts, tokens, int(causal)
    shape, tiles = (heads, key_heads, size), TO_QUERIES
    _to_queries[_grid(queries, heads, tiles)](
        output, to_query, *given, *shape, *tiles[:2], num_warps=tiles.warps, num_stages=tiles.stages
    )
    # A program sums over the query heads that share its keys, unless that would leave too few to fill the GPU.
    tiles = TO_KEYS
    parts = 1 if len(key) // tiles.own * key_heads >= _ENOUGH_PROGRAMS else heads // key_heads
    to_both = key.new_empty(2, len(key), key_heads, parts, size)
    _to_keys[_grid(keys, key_heads * parts, tiles)](
        *to_both, parts, *given, *shape, *tiles[:2], num_warps=tiles.warps, num_stages=tiles.stages
    )
    to_key, to_value = to_both.sum(3) if parts > 1 else to_both.squeeze(3)
    return to_query, to_key, to_value


def _grid(side: Side, heads: int, tiles: Tiles) -> tuple[int, int, int]:
    return heads, -(-side.longest // tiles.own), len(side.starts) - 1


@triton.jit
def _run(starts):
    """Gives the first token and the length of the program's run."""
    start = tl.load(starts + tl.program_id(2))
    return start.to(tl.int64), tl.load(starts + tl.program_id(2) + 1) - start


@triton.jit
def _tile(start, rows, head, HEADS: tl.constexpr, SIZE: tl.constexpr):
    return ((start + rows[:, None]) * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _keys(key, value, first, count, HEADS: tl.constexpr, SIZE: tl.constexpr, WALKED: tl.constexpr):
    columns, skipped = first + tl.arange(0, WALKED), tl.cast(first, tl.int64) * (HEADS * SIZE)
    at, mask = _tile(0, tl.arange(0, WALKED), 0, HEADS, SIZE), (columns < count)[:, None]
    return columns, tl.load(key + skipped + at, mask, 0.0), tl.load(value + skipped + at, mask, 0.0)


@triton.jit(do_not_specialize=["tokens", "causal"])
def _forward(
    query, key, value, output, totals, query_starts, key_starts, tokens, causal,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, WALKED: tl.constexpr,
):  # fmt: skip
    start, count = _run(query_starts)
    key_start, key_count = _run(key_starts)
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * OWN  # the longest tiles go first
    if first >= count:
        return
    rows, scale = first + tl.arange(0, OWN), _LOG2_E * SIZE**-0.5
    at, key_at = _tile(start, rows, head, HEADS, SIZE), (key_start * KEY_HEADS + head // (HEADS // KEY_HEADS)) * SIZE
    q, last_key = tl.load(query + at, (rows < count)[:, None], 0.0), tl.where(causal != 0, rows, key_count - 1)
    end = tl.where(causal != 0, tl.minimum(first + OWN, key_count), key_count)
    largest, total = tl.full([OWN], -float("inf"), tl.float32), tl.zeros([OWN], tl.float32)
    out = tl.zeros([OWN, SIZE], tl.float32)
    for column in range(0, end, WALKED):  # with a second loop for unmasked tiles, ptxas serializes the products
        columns, k, v = _keys(key + key_at, value + key_at, column, key_count, KEY_HEADS, SIZE, WALKED)
        scores = tl.where(columns[None, :] <= last_key[:, None], tl.dot(q, k.T), -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, kept = tl.exp2(scores * scale - new_largest[:, None]), tl.exp2(largest - new_largest)
        largest, total = new_largest, total * kept + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * kept[:, None])
    tl.store(output + at, out * (1 / total)[:, None], (rows < count)[:, None])
    tl.store(totals + head * tokens + start + rows, (largest + tl.log2(total)) / _LOG2_E, rows < count)


@triton.jit(do_not_specialize=["tokens", "causal"])
def _to_queries(
    output, to_query, gradient, query, key, value, totals, means, query_starts, key_starts, tokens, causal,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, WALKED: tl.constexpr,
):  # fmt: skip
    """Also leaves in `means` each query's product of output and gradient, for `_to_keys`."""
    start, count = _run(query_starts)
    key_start, key_count = _run(key_starts)
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * OWN
    if first >= count:
        return
    rows, scale = first + tl.arange(0, OWN), _LOG2_E * SIZE**-0.5
    at, key_at = _tile(start, rows, head, HEADS, SIZE), (key_start * KEY_HEADS + head // (HEADS // KEY_HEADS)) * SIZE
    mask, last_key = (rows < count)[:, None], tl.where(causal != 0, rows, key_count - 1)
    q, to_output = tl.load(query + at, mask, 0.0), tl.load(gradient + at, mask, 0.0)
    mean = tl.sum(tl.load(output + at, mask, 0.0).to(tl.float32) * to_output.to(tl.float32), 1)
    tl.store(means + head * tokens + start + rows, mean, rows < count)
    total = tl.load(totals + head * tokens + start + rows, rows < count, 0.0) * _LOG2_E
    end = tl.where(causal != 0, tl.minimum(first + OWN, key_count), key_count)
    out = tl.zeros([OWN, SIZE], tl.float32)
    for column in range(0, end, WALKED):
        columns, k, v = _keys(key + key_at, value + key_at, column, key_count, KEY_HEADS, SIZE, WALKED)
        scores, to_weights = tl.dot(q, k.T), tl.dot(to_output, v.T)
        weights = tl.where(columns[None, :] <= last_key[:, None], tl.exp2(scores * scale - total[:, None]), 0.0)
        out = tl.dot((weights * (to_weights - mean[:, None])).to(k.dtype), k, out)
    tl.store(to_query + at, out * SIZE**-0.5, mask)


@triton.jit(do_not_specialize=["parts", "tokens", "causal"])
def _to_keys(
    to_key, to_value, parts, gradient, query, key, value, totals, means, query_starts, key_starts, tokens, causal,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, WALKED: tl.constexpr,
):  # fmt: skip
    """Takes each key head's query heads in `parts`. Queries past a run's end load as zeros, and so add nothing."""
    start, count = _run(query_starts)
    key_start, key_count = _run(key_starts)
    part, first = tl.program_id(0), tl.program_id(1) * OWN
    if first >= key_count:
        return
    rows, scale = first + tl.arange(0, OWN), _LOG2_E * SIZE**-0.5
    key_at, mask = _tile(key_start, rows, part // parts, KEY_HEADS, SIZE), (rows < key_count)[:, None]
    k, v = tl.load(key + key_at, mask, 0.0), tl.load(value + key_at, mask, 0.0)
    to_k, to_v = tl.zeros([OWN, SIZE], tl.float32), tl.zeros([OWN, SIZE], tl.float32)
    first_query, begin = tl.where(causal != 0, rows, 0), tl.where(causal != 0, first, 0)
    heads, steps = HEADS // KEY_HEADS // parts, tl.cdiv(count - begin, WALKED)
    at = _tile(0, tl.arange(0, WALKED), 0, HEADS, SIZE)
    for step in range(heads * steps):  # one loop for all heads, so that its pipeline fills once
        head, column = part * heads + step // steps, begin + step % steps * WALKED
        columns, skipped = column + tl.arange(0, WALKED), ((start + column) * HEADS + head) * SIZE
        is_query = columns < count
        q = tl.load(query + skipped + at, is_query[:, None], 0.0)
        to_output = tl.load(gradient + skipped + at, is_query[:, None], 0.0)
        total = tl.load(totals + head * tokens + start + columns, is_query, 0.0) * _LOG2_E
        mean = tl.load(means + head * tokens + start + columns, is_query, 0.0)
        scores, to_weights = tl.dot(k, q.T), tl.dot(v, to_output.T)
        weights = tl.where(columns[None, :] >= first_query[:, None], tl.exp2(scores * scale - total[None, :]), 0.0)
        to_v = tl.dot(weights.to(v.dtype), to_output, to_v)
        to_k = tl.dot((weights * (to_weights - mean[None, :])).to(q.dtype), q, to_k)
    out_at = ((key_start + rows[:, None]) * (KEY_HEADS * parts) + part) * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(to_key + out_at, to_k * SIZE**-0.5, mask)
    tl.store(to_value + out_at, to_v, mask)
