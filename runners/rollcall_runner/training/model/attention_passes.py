"""Computes attention as passes over runs of tokens, which are merged by their log-sum-exps.

The first pass is causal within each run. A second lets the replies of a shared prompt read it where it lies, so no key
is copied, and the backward pass keeps no more than it does without sharing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollcall_runner.training.gpu import attention as hopper

_PLAIN_QUERIES = 512  # at a time, which bounds the scores


class Runs(NamedTuple):
    """Describes runs of tokens that follow each other in a micro-batch."""

    rows: slice
    lengths: list[int]
    starts: Tensor  # from the first of `rows`, and the last run's end
    longest: int

    @classmethod
    def of(cls, first: int, lengths: list[int], device: torch.device) -> Runs:
        # A blocking copy would wait for the last backward pass, and leave the GPU idle while this forward is launched.
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, pin_memory=device.type == "cuda")
        return cls(slice(first, first + sum(lengths)), lengths, starts.to(device, non_blocking=True), max(lengths))


class Pass(NamedTuple):
    """Lets each run of queries read the run of keys that has its number."""

    queries: Runs
    keys: Runs
    is_causal: bool
    window: int | None = None  # the most keys that a query of a causal pass reads, its own included

    @property
    def reach(self) -> tuple[int, int]:
        """Says how far a query reads to its left and right, as flash attention takes it: -1 is no limit."""
        return (self.window - 1 if self.window else -1, 0 if self.is_causal else -1)


def has_flash(like: Tensor) -> bool:
    return like.is_cuda and like.dtype != torch.float32


class MergedPasses(torch.autograd.Function):
    """Takes [tokens, heads, head size]. The first pass must cover all queries and keys."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, passes: list[Pass]) -> Tensor:
        kernel = flash_forward if has_flash(query) else plain_forward
        output, totals = kernel(query, key, value, passes[0])
        for each in passes[1:]:
            rows, keys = each.queries.rows, each.keys.rows
            more, its_totals = kernel(query[rows], key[keys], value[keys], each)
            lead = (its_totals - totals[:, rows]).T[..., None]
            output[rows].mul_((-lead).sigmoid()).addcmul_(more, lead.sigmoid())
            totals[:, rows] = torch.logaddexp(totals[:, rows], its_totals)
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.passes = passes
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # Given the merged output and totals, a pass's backward kernel gives exactly its keys' part of each gradient.
        query, key, value, output, totals = ctx.saved_tensors
        kernel, gradient = flash_backward if has_flash(query) else plain_backward, gradient.contiguous()
        sums = kernel(gradient, query, key, value, output, totals, ctx.passes[0])
        for each in ctx.passes[1:]:
            rows, keys = each.queries.rows, each.keys.rows
            its_totals = totals[:, rows].contiguous()
            parts = kernel(gradient[rows], query[rows], key[keys], value[keys], output[rows], its_totals, each)
            for whole, where, part in zip(sums, (rows, keys, keys), parts, strict=True):
                whole[where].add_(part)
        return *sums, None


def flash_forward(query: Tensor, key: Tensor, value: Tensor, each: Pass) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exps, [heads, tokens]."""
    if hopper.takes(query) and not each.window:
        return hopper.forward(query, key, value, *_sides(each), each.is_causal)
    left, right = each.reach
    output, totals, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *_flash_arguments(each), False, window_size_left=left, window_size_right=right
    )
    return output, totals


def flash_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, totals: Tensor, each: Pass
) -> tuple[Tensor, ...]:
    if hopper.takes(query) and not each.window:
        return hopper.backward(gradient, (query, key, value, output), totals, *_sides(each), each.is_causal)
    left, right = each.reach
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device), torch.empty(0, device=query.device)
    arguments = (gradient, query, key, value, output, totals, *_flash_arguments(each), *no_dropout)
    return torch.ops.aten._flash_attention_backward(*arguments, window_size_left=left, window_size_right=right)


def _sides(each: Pass) -> tuple[hopper.Side, hopper.Side]:
    return hopper.Side(each.queries.starts, each.queries.longest), hopper.Side(each.keys.starts, each.keys.longest)


def _flash_arguments(each: Pass) -> tuple[Any, ...]:
    return each.queries.starts, each.keys.starts, each.queries.longest, each.keys.longest, 0.0, each.reach == (-1, 0)


def plain_forward(query: Tensor, key: Tensor, value: Tensor, each: Pass) -> tuple[Tensor, Tensor]:
    """Does what `flash_forward` does, in fp32 and on any device."""
    output, totals = query.new_empty(query.shape), query.new_empty(query.shape[1::-1], dtype=torch.float32)
    for rows, keys, scores in _scores(query, key, each):
        output[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value[keys].float()).flatten(1, 2)
        totals[:, rows] = scores.logsumexp(-1).flatten(0, 1)
    return output, totals


def plain_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, totals: Tensor, each: Pass
) -> tuple[Tensor, ...]:
    to_query, to_key, to_value = (torch.zeros_like(states, dtype=torch.float32) for states in (query, key, value))
    for rows, keys, scores in _scores(query, key, each):
        weights = (scores - totals[:, rows].unflatten(0, scores.shape[:2])[..., None]).exp()
        to_output = _by_key_head(gradient[rows], key)
        mean = torch.einsum("qhgd,qhgd->hgq", to_output, _by_key_head(output[rows], key))[..., None]
        to_weights = torch.einsum("qhgd,khd->hgqk", to_output, value[keys].float())
        to_scores = weights * (to_weights - mean) / math.sqrt(query.shape[2])
        to_query[rows] = torch.einsum("hgqk,khd->qhgd", to_scores, key[keys].float()).flatten(1, 2)
        to_key[keys] += torch.einsum("hgqk,qhgd->khd", to_scores, _by_key_head(query[rows], key))
        to_value[keys] += torch.einsum("hgqk,qhgd->khd", weights, to_output)
    return tuple(total.to(query.dtype) for total in (to_query, to_key, to_value))


def _scores(query: Tensor, key: Tensor, each: Pass) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields rows of queries, the rows of their keys, and scores: [key heads, queries of each, queries, keys]."""
    left, _ = each.reach
    bounds = (itertools.pairwise(runs.starts.tolist()) for runs in (each.queries, each.keys))
    for (start, stop), (first_key, end) in zip(*bounds, strict=True):
        for first in range(start, stop, _PLAIN_QUERIES):
            rows = slice(first, min(first + _PLAIN_QUERIES, stop))
            keys = slice(first_key, rows.stop if each.is_causal else end)
            scores = torch.einsum("qhgd,khd->hgqk", _by_key_head(query[rows], key), key[keys].float())
            if each.is_causal:
                behind = torch.arange(rows.start, rows.stop)[:, None] - torch.arange(keys.start, keys.stop)
                hidden = (behind < 0) | (behind > left) if left >= 0 else behind < 0
                scores.masked_fill_(hidden.to(scores.device), -math.inf)
            yield rows, keys, scores / math.sqrt(query.shape[2])


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    return states.float().unflatten(1, (key.shape[1], -1))
