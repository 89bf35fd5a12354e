"""The processes of one job, one for each GPU, and the small objects that they pass among themselves."""

from __future__ import annotations

import atexit
import datetime
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
# Ranks wait here while an engine starts or generates. A rank that dies is noticed by the parent, not by this limit.
_PATIENCE = datetime.timedelta(hours=12)


class Team:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, private_folder: Path | None = None) -> None:
        """They meet through a file, not a port, so jobs that share a node cannot collide."""
        self.device = device
        self.rank = rank
        self.size = size
        store = dist.FileStore(str(private_folder / "rendezvous"), size) if private_folder else dist.HashStore()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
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
