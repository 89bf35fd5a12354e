"""Splits a micro-batch among the context-parallel ranks.

Each rank holds one stretch of the tokens. For attention it trades them for all tokens of some heads, so the
micro-batch's passes apply as they are. The trained tokens are dealt out anew for the loss, since a stretch may be all
prompt.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region

from rollcall_runner.training.batches import MicroBatch


def own_part(batch: MicroBatch, groups: Any, sample_rows: list[int] | None) -> MicroBatch:
    """Gives this rank's part. With `sample_rows`, the number of each sample's trained tokens, no sample's are split."""
    rank, ranks = groups.cp.rank(), groups.cp.size()
    if ranks == 1:
        return batch
    length = len(batch.tokens) // ranks
    stretch = slice(rank * length, (rank + 1) * length)
    start, stop = (_cut(len(batch.rows) * each // ranks, sample_rows) for each in (rank, rank + 1))
    is_idle = start == stop  # the rank then takes a token of no weight, to stay in step
    own = slice(0, 1) if is_idle else slice(start, stop)
    # `all_tokens` and then sequence parallelism gather the stretches' pieces, in another order than the tokens'.
    places = torch.arange(len(batch.tokens), device=batch.rows.device).view(groups.tp.size(), ranks, -1)
    return dataclasses.replace(
        batch,
        tokens=batch.tokens[stretch],
        positions=batch.positions[stretch],
        routes=None if batch.routes is None else batch.routes[stretch],
        is_filler=batch.is_filler or is_idle,
        rows=places.transpose(0, 1).flatten()[batch.rows[own]],
        sequences=batch.sequences[own] - batch.sequences[own.start],
        targets=batch.targets[own],
        advantages=batch.advantages[own],
        weights=batch.weights[own] * (not is_idle),
        rollout_logprobs=batch.rollout_logprobs[own],
    )


def _cut(row: int, sample_rows: list[int] | None) -> int:
    """Moves a cut to the nearest end of a sample, where samples stay whole."""
    if not sample_rows:
        return row
    return min(itertools.accumulate(sample_rows, initial=0), key=lambda end: abs(end - row))


def all_tokens(hidden_states: torch.Tensor, group: Any) -> torch.Tensor:
    return gather_from_sequence_parallel_region(hidden_states, group=group) if group.size() > 1 else hidden_states


def by_heads(states: torch.Tensor, group: Any) -> torch.Tensor:
    """Turns [own tokens, heads, size] into [all tokens, own heads, size]. Heads that are too few are repeated."""
    if group.size() == 1:
        return states
    if (copies := group.size() // math.gcd(group.size(), states.shape[1])) > 1:
        states = states.repeat_interleave(copies, dim=1)
    return all_to_all(group, states.unflatten(1, (group.size(), -1)).transpose(0, 1).flatten(0, 1))


def by_tokens(states: torch.Tensor, group: Any) -> torch.Tensor:
    """Turns [all tokens, own heads, size] into [own tokens, heads, size]."""
    if group.size() == 1:
        return states
    return all_to_all(group, states).unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)
