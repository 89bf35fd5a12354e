# mypy: disable-error-code="no-untyped-def"
"""Runs inside vLLM's worker: attention of one new token a sequence over the paged KV cache.

Such a step only has to read the cache once, so its time is set by how many reads are in flight. A program is one warp,
and about ten share an SM, which hides the start of each: most sequences in RL are short. A long one is cut into chunks,
so that none is waited for. The lengths are read only on the GPU, as a CUDA graph needs. Nothing here imports vLLM.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

HEAD_SIZES = (64, 128)  # FlashAttention 3 is as fast at 256
_LAUNCH = {"TILE": 32, "num_warps": 1, "num_stages": 3}
_PROGRAMS = 1024  # at least so many share the cache, if it has the tokens
_SHORTEST_CHUNK, _MOST_CHUNKS = 64, 128  # of a sequence
_PLANNED, _JOINED = 8, 16  # chunks at a time


class Plan(NamedTuple):
    """Cuts a step's sequences into chunks, for all of its layers."""

    chunks: Tensor  # each one's sequence, start and stop, and whether it is that sequence's only one
    spans: Tensor  # each sequence's first chunk, and the one past its last

    @classmethod
    def of(cls, lengths: Tensor, key_heads: int) -> Plan:
        count, cuts = len(lengths), max(_PROGRAMS // key_heads, 1)
        plan, most = cls(lengths.new_empty(count + cuts, 4), lengths.new_empty(count, 2)), count + cuts
        width = triton.next_power_of_2(max(count, 1024))  # One serves all usual batches, so it is compiled once.
        limits = _SHORTEST_CHUNK, _MOST_CHUNKS
        _plan[triton.cdiv(most, _PLANNED),](lengths, *plan, count, most, cuts, *limits, width, _PLANNED)
        return plan


def attend(query: Tensor, cache: Tensor, pages: Tensor, plan: Plan, scale: float, output: Tensor) -> None:
    """Writes `output`, which like `query` is [sequences, heads, size]. A sequence of length 0 only pads the batch.

    `cache` is [pages, key heads, tokens in a page, a key and then its value], and `pages` lists each sequence's.
    """
    (count, heads, size), (_, key_heads, page, _), most = query.shape, cache.shape, len(plan.chunks)
    means, masses = (query.new_empty(most, heads, *rest, dtype=torch.float32) for rest in ([size], []))
    given = query, cache, pages, plan.chunks, means, masses, output, scale * math.log2(math.e)
    pitches = *query.stride()[:2], *cache.stride()[:3], pages.stride(0), *output.stride()[:2]
    shape = key_heads, heads // key_heads, triton.next_power_of_2(max(heads // key_heads, 16)), size, page
    _attend[most * key_heads,](*given, *pitches, *shape, **_LAUNCH)
    _join[count, heads](means, masses, plan.spans, output, *output.stride()[:2], heads, size, _JOINED, num_warps=1)


@triton.jit(do_not_specialize=["count", "most"])
def _plan(
    lengths, chunks, spans, count, most, cuts,
    SHORTEST: tl.constexpr, MOST: tl.constexpr, WIDTH: tl.constexpr, PLANNED: tl.constexpr,
):  # fmt: skip
    """A chunk that is left over gets the sequence -1."""
    sequences = tl.arange(0, WIDTH)
    tokens = tl.load(lengths + sequences, sequences < count, 0)
    longest = tl.maximum(tl.cdiv(tl.sum(tokens), cuts), SHORTEST)
    parts = tl.minimum(tl.cdiv(tokens, longest), MOST)
    ends = tl.cumsum(parts, 0)
    if tl.program_id(0) == 0:
        tl.store(spans + 2 * sequences, ends - parts, sequences < count)
        tl.store(spans + 2 * sequences + 1, ends, sequences < count)
    own = tl.program_id(0) * PLANNED + tl.arange(0, PLANNED)
    is_before = ends[None, :] <= own[:, None]
    sequence, first = tl.sum(is_before.to(tl.int32), 1), tl.max(tl.where(is_before, ends[None, :], 0), 1)
    length = tl.load(lengths + sequence, sequence < count, 1)
    its_parts = tl.minimum(tl.cdiv(length, longest), MOST)
    each = tl.cdiv(tl.cdiv(length, its_parts), SHORTEST // 2) * (SHORTEST // 2)
    tl.store(chunks + 4 * own, tl.where(sequence < count, sequence, -1), own < most)
    tl.store(chunks + 4 * own + 1, (own - first) * each, own < most)
    tl.store(chunks + 4 * own + 2, tl.minimum((own - first + 1) * each, length), own < most)
    tl.store(chunks + 4 * own + 3, its_parts == 1, own < most)


@triton.jit
def _attend(
    query, cache, pages, chunks, means, masses, output, scale,
    query_pitch, query_head_pitch, page_pitch, head_pitch, token_pitch, pages_pitch, pitch, output_head_pitch,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Gives a chunk's mean of values, and the base-2 logarithm of its mass, for the heads that share a key."""
    chunk, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    sequence, start = tl.load(chunks + 4 * chunk), tl.load(chunks + 4 * chunk + 1)
    stop, is_whole = tl.load(chunks + 4 * chunk + 2), tl.load(chunks + 4 * chunk + 3)
    if sequence < 0:
        return
    heads, is_head, columns = key_head * GROUP + tl.arange(0, ROWS), tl.arange(0, ROWS) < GROUP, tl.arange(0, SIZE)
    places = sequence * query_pitch + heads[:, None] * query_head_pitch + columns[None, :]
    queries = tl.load(query + places, is_head[:, None], 0.0)
    pages += sequence.to(tl.int64) * pages_pitch
    cache += key_head.to(tl.int64) * head_pitch
    peak, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, SIZE], tl.float32)
    for first in range(start, stop, TILE):
        tokens = first + tl.arange(0, TILE)
        is_token = tokens < stop
        rows = tl.load(pages + tokens // PAGE, is_token, 0).to(tl.int64) * page_pitch + tokens % PAGE * token_pitch
        # The rest of a page holds whatever was there before, which may not be a number.
        keys = tl.load(cache + rows[:, None] + columns[None, :], is_token[:, None], 0.0)
        values = tl.load(cache + rows[:, None] + SIZE + columns[None, :], is_token[:, None], 0.0)
        scores = tl.where(is_token[None, :], tl.dot(queries, tl.trans(keys)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(weights.to(values.dtype), values, total * fading[:, None])
        peak, mass = new_peak, mass * fading + tl.sum(weights, 1)
    mass = tl.maximum(mass, 1.0)  # A last chunk may be empty. Any other holds its peak, which weighs 1.
    mean, own = total / mass[:, None], chunk * KEY_HEADS * GROUP + heads
    if is_whole:
        outputs = output + sequence * pitch + heads * output_head_pitch
        tl.store(outputs[:, None] + columns[None, :], mean, is_head[:, None])
    else:
        tl.store(masses + own, peak + tl.log2(mass), is_head)
        tl.store(means + own[:, None] * SIZE + columns[None, :], mean, is_head[:, None])


@triton.jit
def _join(means, masses, spans, output, pitch, head_pitch, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr):
    sequence, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    start, stop = tl.load(spans + 2 * sequence), tl.load(spans + 2 * sequence + 1)
    if stop == start + 1:
        return
    peak, mass, total = -1e30, 0.0, tl.zeros([SIZE], tl.float32)
    for first in range(start, stop, ROWS):
        chunks = first + tl.arange(0, ROWS)
        own, is_chunk = chunks * HEADS + head, chunks < stop
        its_masses = tl.load(masses + own, is_chunk, -float("inf"))
        its_means = tl.load(means + own[:, None] * SIZE + columns[None, :], is_chunk[:, None], 0.0)
        new_peak = tl.maximum(peak, tl.max(its_masses))
        weights, fading = tl.exp2(its_masses - new_peak), tl.exp2(peak - new_peak)
        total = total * fading + tl.sum(its_means * weights[:, None], 0)
        peak, mass = new_peak, mass * fading + tl.sum(weights)
    tl.store(output + sequence * pitch + head * head_pitch + columns, total / tl.maximum(mass, 1.0))
