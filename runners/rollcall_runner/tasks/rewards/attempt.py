"""Defines what a reward judges, and what it gives."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.rewards.final_answer import Reply


@dataclass(frozen=True, eq=False)
class Attempt:
    problem: Problem
    reply: Reply  # the model's last
    prompt: str = ""  # as the chat template has rendered it
    ids: Sequence[int] = ()  # of the whole response
    turns: Sequence[dict[str, Any]] = ()  # the whole response as messages
    step: int = 0  # the steps that the weights had behind them


class Score(NamedTuple):
    value: float
    parts: dict[str, float]


@dataclass
class Peers:
    """Gathers the samples of one prompt, for a reward that takes them as a batch."""

    expected: int = 1
    attempts: list[Attempt] = field(default_factory=list)
    calls: dict[str, asyncio.Future[Any]] = field(default_factory=dict)  # each such reward's one call
    complete: asyncio.Event = field(default_factory=asyncio.Event)

    def join(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self.excuse()

    def excuse(self) -> None:
        """Says that the others need not wait for one sample."""
        self.expected -= 1
        if not self.expected:
            self.complete.set()
