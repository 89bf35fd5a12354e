"""Measures wall time for a step's phases, and device time for work that is only queued on a GPU."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rollcall_runner.runtime.team import Team


class StepClock:
    def __init__(self, team: Team, held_bytes: int) -> None:
        """`held_bytes` are a checkpoint's copy. It takes only spare memory, so it is no part of what a step needs."""
        self._team, self._held_bytes = team, held_bytes
        self._on_gpu = team.device.type == "cuda"
        self._started = time.perf_counter()
        self.seconds: dict[str, float] = {}
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._on_gpu:
            torch.cuda.synchronize()
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - started

    def reassign(self, seconds: float, source: str, target: str) -> None:
        """Moves seconds from one phase to another, up to all that the source has."""
        self.seconds[target] = min(seconds, self.seconds[source])
        self.seconds[source] -= self.seconds[target]

    def metrics(self) -> dict[str, float]:
        peak = torch.cuda.max_memory_allocated() - self._held_bytes if self._on_gpu else 0
        return {f"perf/{name}_s": seconds for name, seconds in self.seconds.items()} | {
            "perf/step_s": time.perf_counter() - self._started,
            "perf/peak_vram_bytes": max(self._team.gather(peak)),
        }


class DeviceTimer:
    """Adds up the spans between pairs of marks, without making the host wait until `take`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def mark(self, *_: object) -> None:
        """Starts or ends a span. It takes and ignores arguments, so that it can be an autograd hook."""
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def take(self) -> float:
        spans = list(zip(self._marks[::2], self._marks[1::2], strict=True))
        self._marks = []
        if not self._on_gpu:
            return sum(end - start for start, end in spans)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / 1000
