"""Generates and scores samples. Each rank that drives an engine produces its part, and the first rank collects them."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rollcall_runner.rl.advantages import give_advantages
from rollcall_runner.rl.episodes import Episodes, Exiting, Task
from rollcall_runner.rl.occupancy import Occupancy
from rollcall_runner.rollout.client import few_collections
from rollcall_runner.rollout.engine import Engine
from rollcall_runner.runtime.child_process import deaths_interrupt
from rollcall_runner.runtime.event_loop import ended_by_deaths
from rollcall_runner.runtime.failures import Failure
from rollcall_runner.runtime.team import Team
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards.attempt import Peers
from rollcall_runner.training.sample import Group, Sample

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draw:
    """Holds a group of samples for each of some prompts, and what generating them cost."""

    groups: list[Group] = field(default_factory=list)
    generating_s: float = 0.0  # until the last reply
    scoring_s: float = 0.0  # after the last reply
    retries: int = 0

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]


class Producer:
    """Generates samples for training and evaluation, on one event loop and connection that last the whole job.

    The loop runs on the main thread, and only while that thread waits for samples. So the job's signals interrupt it,
    and math-verify's calls from tools and environments can be timed there.
    """

    def __init__(self, team: Team, engine: Engine | None, cleanup: ExitStack) -> None:
        self.team, self.engine = team, engine
        self.connection: Occupancy | None = None
        self.drivers = [rank for rank, drives in enumerate(team.gather(bool(engine and engine.drives))) if drives]
        if engine and engine.drives:
            self._loop, connections = cleanup.enter_context(asyncio.Runner()), AsyncExitStack()
            self.connection = Occupancy(self._run(connections.enter_async_context(engine.connect())))
            cleanup.callback(lambda: self._run(connections.aclose()))
            cleanup.callback(lambda: self._run(_cancel_others()))  # samples that were begun ahead

    def own_part(self, items: Sequence[T]) -> Sequence[T]:
        """Deals items round-robin to the ranks that drive an engine."""
        return items[self.drivers.index(self.team.rank) :: len(self.drivers)] if self.connection else []

    def attempt(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        """Runs the event loop until `work` ends. A failure is deferred, and from then on nothing runs."""
        engine, connection = self.engine, self.connection
        if not (engine and connection) or self.team.failures.first:
            return None

        def run() -> T:
            with deaths_interrupt(True), engine.explaining_failures(), few_collections(), connection.watching():
                return self._run(work())

        return self.team.failures.attempt(run)

    def produce(self, prompts: list[Prompt], task: Task, version: int, seed: str) -> Draw:
        """Generates this rank's part without waiting for other ranks. A failure is deferred until `collect`."""
        if not (local := self.own_part(prompts)):
            return Draw()
        count = task.sampling.samples_per_prompt
        with_logprobs = count if task.logprob_samples is None else math.ceil(task.logprob_samples / len(prompts))
        return self.attempt(lambda: self._draw(local, task, with_logprobs, version, seed)) or Draw()

    def collect(self, local: list[Draw]) -> list[Draw]:
        """Joins all ranks' parts of each draw on the first rank. Other ranks get no draws. Every rank must call it."""
        self.team.halt_on_failure()
        parts = self.team.collect(local, self.drivers)
        draws = [_joined(list(of_one_draw)) for of_one_draw in zip(*parts, strict=True)]
        samples = [sample for draw in draws for sample in draw.samples]
        if failures := [sample.failure for sample in samples if sample.failure]:
            if len(failures) == len(samples):
                cause = f"all {len(samples)} samples of a rollout failed. The first: {failures[0]}"
                self.team.failures.report(Failure(cause, is_users=True))
            else:
                log.warning(
                    "%d of %d samples failed and are skipped. First: %s", len(failures), len(samples), failures[0]
                )
        self.team.halt_on_failure()
        return draws

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self._loop.run(ended_by_deaths(work))
        except BaseException as error:  # a signal's exception leaves the loop with its tasks still waiting
            self._loop.run(_cancel_others())
            if isinstance(error, Exiting):
                raise SystemExit(*error.args) from None
            raise

    async def _draw(self, prompts: Sequence[Prompt], task: Task, with_logprobs: int, version: int, seed: str) -> Draw:
        count, connection = task.sampling.samples_per_prompt, self.connection
        assert connection
        started, retries = time.perf_counter(), connection.retries
        connection.begin_sessions(count * len(prompts), seed)
        episodes, peers = Episodes(task, connection, version), [Peers(count) for _ in prompts]
        playing = [
            episodes.play(prompt, f"{seed}/{number * count + n:06}", n < with_logprobs, peers[number])
            for number, prompt in enumerate(prompts)
            for n in range(count)
        ]
        samples = await asyncio.gather(*playing)
        groups = [samples[start : start + count] for start in range(0, len(samples), count)]
        for group in groups:
            give_advantages(group, task.comparison)
        last_reply = episodes.last_reply_at
        return Draw(groups, last_reply - started, time.perf_counter() - last_reply, connection.retries - retries)


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def _joined(parts: list[Draw]) -> Draw:
    """Joins the ranks' parts of a draw in the prompts' order, which were dealt round-robin."""
    generating = max(part.generating_s for part in parts)
    return Draw(
        [group for dealt in itertools.zip_longest(*(part.groups for part in parts)) for group in dealt if group],
        generating,
        max(part.generating_s + part.scoring_s for part in parts) - generating,
        sum(part.retries for part in parts),
    )
