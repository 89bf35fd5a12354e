"""Keeps several steps' groups under way on one engine, so that no step waits for its longest reply."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from rollcall_runner.rl.advantages import give_advantages, is_tied
from rollcall_runner.rl.carrying import Carrying
from rollcall_runner.rl.episodes import Episodes, Task
from rollcall_runner.rl.producer import Draw
from rollcall_runner.rl.transcripts import name_of
from rollcall_runner.rollout.engine import Connection, Request
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards.attempt import Peers
from rollcall_runner.training.sample import Group, Sample

T = TypeVar("T")
_PROBE_TOKENS = 16
_POLL_S = 0.005
_TICKS_TO_SEND = 16  # a request needs so many turns of the event loop to connect and be written


class Taken(NamedTuple):
    positions: list[int]  # of the prompts, in the job's order
    draws: list[Draw]  # the prompts' own groups, and those drawn in place of tied ones
    probes: list[Sample]


class New(NamedTuple):
    position: int
    prompt: Prompt
    begin: Callable[[int], int]  # takes the step that begins it, and gives the last that may train on it


@dataclass
class _Flight:
    position: int
    due: int  # the last step that may train on it
    groups: asyncio.Task[list[Group]]


def batches_in_hand(lead: int) -> int:
    """Returns how many steps' batches are in hand, and so the most that are generated at once.

    They use half of the allowed lead. The other half is slack for long replies, which shorter ones overtake.
    """
    return 1 + math.ceil(lead / 2)


def held_back(before: int, surplus: int, count: int, in_hand: int) -> int:
    """Returns how many of the newest groups wait to begin, since those that are whole early only grow stale.

    `surplus` is by how many whole groups a step had more than its `count` when it could first have begun. A shortfall
    costs time, so it is made up at once. Two steps' groups always begin.
    """
    return max(min(before + (math.ceil(surplus / 4) if surplus > 0 else surplus), in_hand - 2 * count), 0)


def choose(dues: Sequence[int], are_whole: Sequence[bool], step: int, count: int) -> list[int] | None:
    """Picks the `count` oldest whole groups, unless the others could then not all be trained on in time.

    `dues` has each group's last allowed step, in ascending order.
    """
    chosen = [index for index, is_whole in enumerate(are_whole) if is_whole][:count]
    skipped = set(chosen)
    left = (due for index, due in enumerate(dues) if index not in skipped)
    is_in_time = all(step + 1 + place // count <= due for place, due in enumerate(left))
    return chosen if len(chosen) == count and is_in_time else None


class Pool:
    """Holds one rank's groups, from their prompts to the step that takes them. Its coroutines run one at a time."""

    def __init__(
        self, connection: Connection, carrying: Carrying, task: Task, spares: Callable[[str], Prompt], most_spares: int
    ) -> None:
        self._connection, self._task, self._spares, self._most_spares = connection, task, spares, most_spares
        self._carrying, self._episodes = carrying, Episodes(task, carrying, 0)
        self._flights: list[_Flight] = []
        self._unbegun, self._held_back = deque[New](), 0
        self._news = asyncio.Event()
        self._error: BaseException | None = None
        self._retries = connection.retries
        self._prompt: Prompt | None = None  # the newest, which the probes use

    @property
    def is_quiet(self) -> bool:
        return not self._carrying.under_way

    async def take(self, step: int, count: int, new: list[New], probes: int) -> Taken:
        """Adds the `new` prompts, and waits until `count` groups can be taken. The engine has `step`'s weights."""
        started, self._episodes.version = time.perf_counter(), step
        self._prompt = new[-1].prompt if new else self._prompt
        self._connection.begin_sessions(0, str(step))
        probing = [self._start(self._probe(f"-probe-{step}/{number}", step)) for number in range(probes)]
        await asyncio.sleep(0)  # so that the probes are first in the engine's queue
        self._carrying.release(step)
        self._unbegun += new
        self._begin(step, count, 0)
        await self._until(lambda: all(each.done() for each in probing))
        surplus = sum(each.groups.done() for each in self._flights) - count
        if surplus < 0 or self._choose(step, count):  # a step that waits for a deadline needs the engine full
            self._begin(step, count, surplus)
        chosen = await self._until(lambda: self._choose(step, count))
        for _ in range(_TICKS_TO_SEND):  # a step that has not waited must still leave the engine its work
            await asyncio.sleep(0)
        flights = [self._flights.pop(index) for index in reversed(chosen)][::-1]
        groups, now = [each.groups.result() for each in flights], time.perf_counter()
        scoring_s = now - self._carrying.last_reply_at if self.is_quiet else 0.0
        retries, self._retries = self._connection.retries - self._retries, self._connection.retries
        own = Draw([its[0] for its in groups], now - started - scoring_s, scoring_s, retries)
        spares = Draw([group for its in groups for group in its[1:]])
        return Taken([each.position for each in flights], [own, spares], [each.result() for each in probing])

    async def work_until(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            await asyncio.sleep(_POLL_S)
            self._check()

    def hold(self) -> None:
        self._carrying.hold()

    def _begin(self, step: int, count: int, surplus: int) -> None:
        self._held_back = held_back(self._held_back, surplus, count, len(self._flights) + len(self._unbegun))
        while len(self._unbegun) > self._held_back:
            at, prompt, begin = self._unbegun.popleft()
            self._flights.append(_Flight(at, begin(step), self._start(self._fly(at, prompt))))
        self._flights.sort(key=lambda each: each.due)  # a resume with other settings may have mixed them

    def _choose(self, step: int, count: int) -> list[int] | None:
        return choose([each.due for each in self._flights], [each.groups.done() for each in self._flights], step, count)

    async def _until(self, find: Callable[[], T | None]) -> T:
        while True:
            self._check()
            if found := find():
                return found
            await self._news.wait()
            self._news.clear()

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        (task := asyncio.create_task(work)).add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        self._error = self._error or error
        self._news.set()

    def _check(self) -> None:
        if self._error:
            raise self._error

    async def _fly(self, position: int, prompt: Prompt) -> list[Group]:
        """Generates a prompt's group, and then spare prompts' groups for as long as the rewards tie."""
        groups = [await self._group(prompt, name_of(position))]
        while is_tied(groups[-1]) and len(groups) <= self._most_spares:
            name = f"{name_of(position)}+{len(groups)}"
            groups.append(await self._group(self._spares(name), name))
        return groups

    async def _group(self, prompt: Prompt, name: str) -> Group:
        count = self._task.sampling.samples_per_prompt
        peers = Peers(count)
        group = await asyncio.gather(*(self._episodes.play(prompt, f"{name}/{n}", True, peers) for n in range(count)))
        give_advantages(group, self._task.comparison)
        return group

    async def _probe(self, session: str, version: int) -> Sample:
        """Has the current weights write a few tokens, by which the trainer can tell that they have arrived."""
        assert self._prompt
        sampling = self._task.sampling
        sampling = replace(sampling, max_response_len=min(sampling.max_response_len, _PROBE_TOKENS))
        sample = Sample(self._prompt.ids)
        completion = await self._carrying.generate(Request(sample.prompt_ids, sampling, version, session))
        sample.add_reply(completion, "", version)
        return sample
