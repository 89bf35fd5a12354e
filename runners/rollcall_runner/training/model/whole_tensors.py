"""Joins the ranks' shards into whole tensors under Hugging Face's names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

CHOICE_BIAS = "gate.e_score_correction_bias"  # it has no gradient, and is fp32 in any model


@dataclass(frozen=True, eq=False)
class Part:
    """Describes this rank's shard of a tensor. A name with {} stands for a stack of experts.

    Parts of one name that follow each other make up its rows, and tensor parallelism cuts each of them.
    """

    name: str
    parameter: Any
    split: int | None = None  # the dimension that tensor parallelism cuts
    cut: Callable[[torch.Tensor], torch.Tensor] = field(default=lambda whole: whole)  # takes its rows of the parameter
    grouped: bool = False  # its rows come in one block for each key-value head
    start: int = 0  # where it begins in the whole tensor's `split` dimension; for a stack, its first expert
    rows: int | None = None  # of the whole tensor, where the model's may have more as padding

    @property
    def is_stack(self) -> bool:
        return "{}" in self.name

    @property
    def shape(self) -> list[int]:
        shape = list(self.value().shape)
        return [math.prod(shape[:2]), *shape[2:]] if self.grouped else shape

    def value(self) -> torch.Tensor:
        return self.cut(self.parameter.data)

    def gradient(self) -> torch.Tensor:
        return self.cut(self.parameter.main_grad if self.parameter.requires_grad else torch.zeros_like(self.parameter))


class WholeTensors:
    def __init__(self, parts: Iterable[Part], groups: Any) -> None:
        self._groups = groups
        self._tensors = [list(its) for _, its in itertools.groupby(parts, lambda part: part.name)]
        own = [shape for its in self._tensors for shape in self._whole_shapes(its)]
        self._stages: list[Any] = [own] * groups.pp.size()
        if len(self._stages) > 1:
            dist.all_gather_object(self._stages, own, groups.pp)

    @property
    def shapes(self) -> dict[str, list[int]]:
        return dict(shape for stage in self._stages for shape in stage)

    def of(self, shard_of: Callable[[Part], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields every tensor whole on every rank, one at a time. All ranks must read to the end, in step."""
        pipeline, like = self._groups.pp, shard_of(self._tensors[0][0]).new_empty(0)
        for stage, shapes in enumerate(self._stages):
            if stage == pipeline.rank():
                tensors = (each for parts in self._tensors for each in self._gathered(parts, shard_of))
            else:
                tensors = (
                    (name, like.new_empty(shape, dtype=torch.float32 if name.endswith(CHOICE_BIAS) else None))
                    for name, shape in shapes
                )
            for name, tensor in tensors:
                if pipeline.size() > 1:
                    tensor = tensor.contiguous()
                    dist.broadcast(tensor, group=pipeline, group_src=stage)
                yield name, tensor

    def _gathered(
        self, parts: list[Part], shard_of: Callable[[Part], torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        first = parts[0]
        if first.is_stack:
            experts = (expert for stack in _from_each(shard_of(first), self._groups.ep) for expert in stack)
            yield from ((first.name.format(number), expert) for number, expert in enumerate(experts))
            return
        wholes = (self._whole(part, shard_of(part)) for part in parts)
        yield first.name, (torch.cat(list(wholes)) if parts[1:] else next(wholes))[: first.rows]

    def _whole(self, part: Part, shard: torch.Tensor) -> torch.Tensor:
        shard = shard.reshape(part.shape)
        if part.split is None or self._groups.tp.size() == 1:
            return shard
        return torch.cat(_from_each(shard, self._groups.tp), part.split)

    def _whole_shapes(self, parts: list[Part]) -> list[tuple[str, list[int]]]:
        part, shape = parts[0], [sum(each.shape[0] for each in parts), *parts[0].shape[1:]]
        if part.is_stack:
            return [(part.name.format(number), shape[1:]) for number in range(shape[0] * self._groups.ep.size())]
        if part.split is not None:
            shape[part.split] *= self._groups.tp.size()
        return [(part.name, [part.rows or shape[0], *shape[1:]])]


def _from_each(tensor: torch.Tensor, group: Any) -> list[torch.Tensor]:
    if group.size() == 1:
        return [tensor]
    parts = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group)
    return parts
