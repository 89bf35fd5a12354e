"""The processes of one job, one for each GPU, and the small objects that they pass among themselves."""

from __future__ import annotations

import atexit
import datetime
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rollcall_runner.node import Rendezvous

T = TypeVar("T")
# Ranks wait here while an engine starts or generates. Their parent notices a death, and the supervisor a stall.
_PATIENCE = datetime.timedelta(hours=12)


class Team:
    def __init__(
        self,
        device: torch.device,
        rank: int = 0,
        size: int = 1,
        place: Path | Rendezvous | dist.Store | None = None,
        engine_hosts: int = 0,
    ) -> None:
        """`place` is where the ranks meet: a private folder if they share a node.

        The last `engine_hosts` ranks do not train. Megatron takes the default process group for the whole trainer, so
        the two sides then each have their own, as `side`.
        """
        self.device = device
        self.rank = rank
        self.size = size
        self.trainers = size - engine_hosts
        self.trains = rank < self.trainers
        self.generates = not (engine_hosts and self.trains)
        self.store = _store(place, rank, size)
        self.side = self
        if engine_hosts:
            side = (rank, self.trainers) if self.trains else (rank - self.trainers, engine_hosts)
            self.side = Team(device, *side, dist.PrefixStore(f"side-{self.trains}", self.store))
            self._group = self.own_group("everyone", range(size), on_device=False)
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self.store, rank=rank, world_size=size, timeout=_PATIENCE)
        if size == 1:
            atexit.register(dist.destroy_process_group)
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def own_group(self, name: str, members: Sequence[int], on_device: bool) -> dist.ProcessGroup:
        """Only the members call it. `new_group` will not do, since it draws on one default group."""
        kinds = dist.ProcessGroup.BackendType
        shape: Any = (dist.PrefixStore(name, self.store), members.index(self.rank), len(members), _PATIENCE)
        group = dist.ProcessGroup(*shape[:3])
        group._set_default_backend(kinds.GLOO)
        group._register_backend(torch.device("cpu"), kinds.GLOO, dist.ProcessGroupGloo(*shape))
        if on_device and self.device.type == "cuda":
            group._register_backend(self.device, kinds.NCCL, dist.ProcessGroupNCCL(*shape))
        return group

    @property
    def is_first(self) -> bool:
        """The first rank writes the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """Do it once, while the others wait for the outcome."""
        outcome: list[Any] = [action() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(outcome, group=self._group, group_src=0)
        return outcome[0]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self._group)


def _store(place: Path | Rendezvous | dist.Store | None, rank: int, size: int) -> dist.Store:
    if place is None or size == 1:  # a lone rank's process group lives until exit, long after its private folder
        return dist.HashStore()
    if isinstance(place, dist.Store):
        return place
    if isinstance(place, Path):
        return dist.FileStore(str(place / "rendezvous"), size)
    listener = place.listener.detach() if place.listener and rank == 0 else None
    return dist.TCPStore(place.host, place.port, size, rank == 0, _PATIENCE, master_listen_fd=listener)
