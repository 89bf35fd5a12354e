"""Joins a job's ranks, one for each GPU, and passes values among them as JSON."""

from __future__ import annotations

import atexit
import copy
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from rollcall_runner.runtime import wire
from rollcall_runner.runtime.failures import DeferredFailures, Halted
from rollcall_runner.runtime.folder_store import FolderStore
from rollcall_runner.runtime.no_pickles import send_objects_as_json
from rollcall_runner.runtime.node import Rendezvous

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
        """Joins the other ranks at `place`, which is a private folder if they share a node.

        The last `engine_hosts` ranks do not train. Megatron takes the default process group for the whole trainer, so
        the two sides then each have their own, as `side`.
        """
        send_objects_as_json()
        self.failures = DeferredFailures()
        self.device = device
        self.rank = rank
        self.size = size
        self.trainers = size - engine_hosts
        self.trains = rank < self.trainers
        self.generates = not (engine_hosts and self.trains)
        self.store = _store(place, size)
        self.side = self
        if engine_hosts:
            side = (rank, self.trainers) if self.trains else (rank - self.trainers, engine_hosts)
            self.side = Team(device, *side, dist.PrefixStore(f"side-{self.trains}", self.store))
            self.side.failures = self.failures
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
        """Makes a process group. Only its members call this, whereas `new_group` draws on one default group."""
        kinds = dist.ProcessGroup.BackendType
        shape: Any = (dist.PrefixStore(name, self.store), members.index(self.rank), len(members), _PATIENCE)
        group = dist.ProcessGroup(*shape[:3])
        group._set_default_backend(kinds.GLOO)
        group._register_backend(torch.device("cpu"), kinds.GLOO, dist.ProcessGroupGloo(*shape))
        if on_device and self.device.type == "cuda":
            group._register_backend(self.device, kinds.NCCL, dist.ProcessGroupNCCL(*shape))
        return group

    @functools.cached_property
    def in_background(self) -> Team:
        """Gives the same ranks, for a second thread whose collectives must not mix with the main one's.

        Every rank of the default process group must ask for it at the same point.
        """
        other = copy.copy(self)
        other._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        return other

    @property
    def group(self) -> dist.ProcessGroup:
        return self._group

    @property
    def is_first(self) -> bool:
        """Says whether this is the first rank, which writes the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """Runs an action on the first rank, while the others wait for its outcome."""
        return self.from_rank(0, action() if self.is_first else None)

    def from_rank(self, rank: int, value: Any) -> Any:
        """Broadcasts one rank's value to every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self._group, group_src=rank)
        return values[0]

    def collect(self, value: T, senders: Sequence[int]) -> list[T]:
        """Gives the first rank the senders' values, and the others nothing."""
        if self.is_first:
            return [self._receive(rank) if rank else value for rank in senders]
        if self.rank in senders:
            self._send(wire.encode(value), 0)
        return []

    def scatter(self, values: Sequence[T], index_of_rank: Sequence[int]) -> T:
        """Gives each rank only its own one of the first rank's values."""
        if not self.is_first:
            return cast(T, self._receive(0))
        encoded = {index: wire.encode(values[index]) for index in set(index_of_rank[1:])}
        for rank in range(1, self.size):
            self._send(encoded[index_of_rank[rank]], rank)
        return values[index_of_rank[0]]

    def halt_on_failure(self) -> None:
        """Raises `Halted` on every rank if any has deferred a failure, which all then hold."""
        if failure := next(filter(None, self.gather(self.failures.first)), None):
            self.failures.first = failure
            raise Halted(failure)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self._group)

    @contextmanager
    def coming_together(self) -> Iterator[Callable[[], bool]]:
        """Acts as a barrier during which this rank can work, and yields a function that says whether all have come."""
        barrier = dist.barrier(self._group, async_op=True) if self.size > 1 else None
        yield barrier.is_completed if barrier else lambda: True
        if barrier:
            barrier.wait()

    def _send(self, data: bytes, rank: int) -> None:
        """Sends bytes to one rank. torch's object collectives would pad each rank's value to the largest."""
        for tensor in (torch.tensor([len(data)]), torch.frombuffer(bytearray(data), dtype=torch.uint8)):
            self._group.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        self._group.recv([size := torch.tensor([0])], rank, 0).wait()
        self._group.recv([data := torch.empty(int(size), dtype=torch.uint8)], rank, 0).wait()
        return wire.decode(data.numpy().tobytes())


def _store(place: Path | Rendezvous | dist.Store | None, size: int) -> dist.Store:
    if place is None or size == 1:  # a lone rank's process group lives until exit, long after its private folder
        return dist.HashStore()
    if isinstance(place, dist.Store):
        return place
    if isinstance(place, Rendezvous):
        return FolderStore(place.store, _PATIENCE)
    store = dist.FileStore(str(place / "rendezvous"), size)
    store.set_timeout(_PATIENCE)
    return store
