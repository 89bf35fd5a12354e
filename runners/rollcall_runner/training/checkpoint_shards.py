"""Gives Adam's state the shapes of the model's whole tensors, so that a checkpoint loads in any layout.

A rank holds a flat run of each of its parameters' elements. Such a run is a few boxes of the whole tensor, and each box
is saved and loaded in place. Megatron's own `fully_reshardable` format gathers all the state on one replica instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

Box = tuple[tuple[int, ...], tuple[int, ...]]  # its first corner and its shape


class FlatState(NamedTuple):
    """Holds this rank's share of one parameter's state, which begins at the element `start`."""

    parameter: torch.Tensor
    start: int
    tensors: Mapping[str, torch.Tensor]


def where_they_lie(wrapped: Any, model: Mapping[str, Any], states: Iterable[FlatState]) -> list[FlatState]:
    """Points `model` and the states at the host's copy of any weights that are offloaded.

    `wrapped` is Megatron's data-parallel wrapper. It frees their storage, and leaves each view its shape and offset.
    """
    buffers = [*wrapped.buffers, *wrapped.expert_parallel_buffers]
    views: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # with the tensor itself, so that its id stays its own

    def located(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()).nbytes() or not tensor.numel():
            return tensor
        (copy,) = (each.param_data_cpu for each in buffers if each.param_data.untyped_storage() is storage)
        view = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return views.setdefault(id(tensor), (tensor, view))[1]

    for entry in model.values():
        if isinstance(entry, ShardedTensor | ShardedTensorFactory):
            entry.data = located(entry.data)
    return [
        FlatState(located(parameter), start, {name: located(tensor) for name, tensor in tensors.items()})
        for parameter, start, tensors in states
    ]


def in_model_space(states: Iterable[FlatState], model: Mapping[str, Any], vocabulary: int) -> list[ShardedTensor]:
    """`model` is the model's sharded state, which says where in the whole tensors each parameter lies."""
    placed = {
        id(entry.data): entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
        for entry in model.values()
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }
    return [
        shard
        for state in states
        for piece in placed[id(state.parameter)]
        for shard in _shards(state, piece, vocabulary)
    ]


def _shards(state: FlatState, piece: ShardedTensor, vocabulary: int) -> Iterator[ShardedTensor]:
    """A piece is a block of a parameter's rows. Those that only pad the vocabulary for `tp` are left out."""
    rows = vocabulary if piece.allow_shape_mismatch else piece.global_shape[0]
    shape = (max(0, min(piece.local_shape[0], rows - piece.global_offset[0])), *piece.local_shape[1:])
    shift = piece.data.storage_offset() - state.parameter.storage_offset() - state.start
    for name, flat in state.tensors.items():
        first = max(0, shift)
        for corner, size in boxes(shape, first - shift, min(len(flat) - shift, math.prod(shape))):
            yield ShardedTensor(
                f"adam.{name}.{piece.key}",
                flat[first : first + math.prod(size)].view(size),
                flat.dtype,
                local_shape=size,
                global_shape=(rows, *piece.global_shape[1:]),
                global_offset=tuple(map(sum, zip(piece.global_offset, corner, strict=True))),
                axis_fragmentations=None,
                replica_id=(*piece.replica_id[:2], 0),  # data-parallel replicas each hold other elements
            )
            first += math.prod(size)


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Cuts a tensor's elements from `start` to `stop` into contiguous boxes, in their order."""
    inner = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        if not offset and (rows := (stop - start) // inner):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * inner
        else:
            end = min(inner, stop - row * inner)
            yield from (((row, *corner), (1, *size)) for corner, size in boxes(shape[1:], offset, end))
            start = row * inner + end
