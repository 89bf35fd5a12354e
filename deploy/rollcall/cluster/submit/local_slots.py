"""Shares a machine's GPUs among all of a user's local batches, the oldest first."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from rollcall.config.runner import Runner

_TICKET_S = 3  # A batch that has not asked for so long has died or is suspended, and loses its turn.
Slots = dict[str, IO[bytes]]


def local_devices(runner: Runner) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = [str(number) for number in range(runner.gpus_per_node)] if visible is None else visible.split(",")
    return [device.strip() for device in devices if device.strip() not in ("", "-1")][: runner.gpus_per_node]


def release(slots: Slots) -> None:
    for lock in slots.values():
        lock.close()


class Line:
    """Holds one batch's turn. The locks are on a local disk, where flock can be trusted.

    A batch leaves a ticket on each slot of a kind that it lacks, and later batches keep off those slots.
    """

    def __init__(self, runs: Path, runner: Runner, gpus: int, submitted_ns: int) -> None:
        self._folder = Path(tempfile.gettempdir(), f"rollcall-slots-{os.getuid()}")
        self._turn, self._gpus = f"{submitted_ns:020}-{os.getpid()}", gpus
        self._devices = {device: f"gpu {device}" for device in local_devices(runner)}
        places = range(runner.max_parallel or max(runner.gpus_per_node, 1))
        self._places = [f"place {runs} {runner.name} {place}" for place in places]

    def take(self) -> tuple[list[str], Slots] | None:
        """Locks a job's GPUs and a place among the runner's jobs. Returns None if it must ask again."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        cards, place = self._lock([*self._devices.values()], self._gpus), self._lock(self._places, 1)
        if len(cards) == self._gpus and place:
            return [device for device, name in self._devices.items() if name in cards], cards | place
        self._mark([*self._devices.values()], len(cards) < self._gpus)
        self._mark(self._places, not place)
        release(cards | place)
        return None

    def leave(self) -> None:
        self._mark([*self._devices.values(), *self._places], False)

    def _lock(self, names: Sequence[str], count: int) -> Slots:
        slots: Slots = {}
        for name in names:
            if len(slots) < count and not self._is_promised(path := self._path(name)):
                file = path.open("ab")
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    slots[name] = file
                except BlockingIOError:
                    file.close()
        return slots

    def _is_promised(self, slot: Path) -> bool:
        for ticket in self._folder.glob(f"{slot.name}.*"):
            with contextlib.suppress(FileNotFoundError):
                if abs(time.time() - ticket.stat().st_mtime) > _TICKET_S:
                    ticket.unlink()
                elif ticket.suffix[1:] < self._turn:
                    return True
        return False

    def _mark(self, names: Sequence[str], are_lacked: bool) -> None:
        for ticket in (self._path(name).with_suffix(f".{self._turn}") for name in names):
            with contextlib.suppress(OSError):  # A full disk may cost the batch its turn, but not its jobs.
                ticket.touch() if are_lacked else ticket.unlink()

    def _path(self, name: str) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
