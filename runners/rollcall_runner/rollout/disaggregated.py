"""Implements disaggregated placement: the first trainer broadcasts flat weight buckets to the engines' ranks."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from rollcall_runner.rollout.engine import Engine, NamedTensors
from rollcall_runner.rollout.weight_bucket import Layout, WeightBucket
from rollcall_runner.runtime.team import Team


class WeightLink:
    """Links the first trainer to every rank that hosts an engine. Each of those ranks creates a link."""

    def __init__(self, team: Team, bucket_bytes: int) -> None:
        self._group = team.own_group("weights", [0, *range(team.trainers, team.size)], on_device=True)
        self._data = torch.empty(bucket_bytes, dtype=torch.uint8, device=team.device)
        self._bucket = WeightBucket(self._data)

    def send(self, weights: NamedTensors) -> None:
        for layout in self._bucket.buckets_of(weights):
            self._pass_on(layout)
        self._pass_on([])

    def receive(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the broadcast tensors. Each must be copied before the next is asked for."""
        while layout := self._pass_on([]):
            yield from self._bucket.read(layout)

    def _pass_on(self, layout: Layout) -> Layout:
        """Broadcasts the sender's layout and bytes to every rank. An empty layout ends a sync."""
        layouts = [layout]
        dist.broadcast_object_list(layouts, group=self._group, group_src=0)
        if layouts[0]:
            dist.broadcast(self._data, group=self._group, group_src=0)
        return layouts[0]


class SendsWeights:
    def __init__(self, link: WeightLink | None, weights: Callable[[], NamedTensors]) -> None:
        self._link = link
        self._weights = weights

    def to_trainer(self) -> None:
        pass

    def to_engine(self) -> None:
        """Sends the weights to the engines. The other trainers only hand the first their shards."""
        if self._link:
            self._link.send(self._weights())
        else:
            collections.deque(self._weights(), maxlen=0)


class ReceivesWeights:
    def __init__(self, link: WeightLink, engine: Engine) -> None:
        self._link = link
        self._engine = engine

    def to_trainer(self) -> None:
        pass

    def to_engine(self) -> None:
        self._engine.load_weights(self._link.receive())
