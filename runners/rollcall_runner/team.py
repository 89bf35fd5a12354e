"""The processes of one job, one for each GPU, and the small objects that they pass among themselves."""

from __future__ import annotations

import atexit
import datetime
from collections.abc import Callable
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
        self, device: torch.device, rank: int = 0, size: int = 1, place: Path | Rendezvous | None = None
    ) -> None:
        """`place` is where the ranks meet: a private folder if they share a node."""
        self.device = device
        self.rank = rank
        self.size = size
        self.store = _store(place, rank, size)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self.store, rank=rank, world_size=size, timeout=_PATIENCE)
        if size == 1:
            atexit.register(dist.destroy_process_group)
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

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
            dist.broadcast_object_list(outcome, 0, self._group)
        return outcome[0]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self._group)


def _store(place: Path | Rendezvous | None, rank: int, size: int) -> dist.Store:
    if place is None or size == 1:  # a lone rank's process group lives until exit, long after its private folder
        return dist.HashStore()
    if isinstance(place, Path):
        return dist.FileStore(str(place / "rendezvous"), size)
    listener = place.listener.detach() if place.listener and rank == 0 else None
    return dist.TCPStore(place.host, place.port, size, rank == 0, _PATIENCE, master_listen_fd=listener)
