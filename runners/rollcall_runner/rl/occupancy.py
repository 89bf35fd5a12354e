"""Measures how full the engines are kept, and from that the share of a step that the GPUs spend idle."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rollcall_runner.rollout.engine import Completion, Connection, Request


class Usage(NamedTuple):
    full_s: float = 0.0  # a second with half of `full` replies under way counts as half
    tokens: int = 0


class Occupancy:
    """Wraps a connection. It counts time only while the event loop runs, since replies go unnoticed otherwise."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.begin_sessions, self.end_session = connection.begin_sessions, connection.end_session
        self._full, self._under_way, self._full_s, self._tokens = 1, 0, 0.0, 0
        self._since: float | None = None

    @property
    def retries(self) -> int:
        return self._connection.retries

    def restart(self, full: int) -> None:
        """Starts a step's count. The engine is full with `full` replies under way."""
        self._full, self._full_s, self._tokens = max(full, 1), 0.0, 0

    def usage(self) -> Usage:
        return Usage(self._full_s, self._tokens)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._since = time.perf_counter()
        try:
            yield
        finally:
            self._change(0)
            self._since = None

    async def generate(self, request: Request) -> Completion:
        self._change(1)
        try:
            completion = await self._connection.generate(request)
        finally:
            self._change(-1)
        self._tokens += len(completion.ids)
        return completion

    def _change(self, by: int) -> None:
        if self._since is not None:
            since, self._since = self._since, time.perf_counter()
            self._full_s += (self._since - since) * min(1, self._under_way / self._full)
        self._under_way += by


def idle_share(step_s: float, waiting_s: float, full_s: float, rollout_share: float) -> float:
    """Returns the share of the GPUs' time that went to waiting. `rollout_share` of them only generate.

    `waiting_s` is the trainer's wait for samples, and `full_s` the engines' mean.
    """
    disaggregated_s = (1 - rollout_share) * waiting_s + rollout_share * (step_s - full_s)
    idle_s = disaggregated_s if rollout_share else waiting_s - full_s
    return min(max(idle_s / step_s, 0.0), 1.0)
