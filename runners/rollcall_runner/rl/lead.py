"""Runs generation ahead of training. Each rank that drives an engine has a pool, and gives its share of each step."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

from rollcall.fit.staleness import lead_of
from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.carrying import Carrying
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.pool import New, Pool, batches_in_hand
from rollcall_runner.rl.producer import Draw, Producer
from rollcall_runner.rl.prompt_queue import PromptQueue
from rollcall_runner.rl.transcripts import Transcripts
from rollcall_runner.rollout.engine import Interruptible
from rollcall_runner.tasks.prompt_order import MixOrder, PromptOrder
from rollcall_runner.training.sample import Sample

_PROBES = 8
_BETWEEN_CUTS_S = 0.1


class Lead:
    """Keeps generation ahead of training. Every rank makes the same calls.

    From `settle` to the next `take`, the engines have no request under way.
    """

    def __init__(
        self,
        producer: Producer,
        order: PromptOrder | MixOrder,
        queue: PromptQueue,
        transcripts: Transcripts,
        task: Task,
        settings: RlSettings,
    ) -> None:
        self._producer, self._order, self._queue, self._settings = producer, order, queue, settings
        team, engine = producer.team, producer.engine
        self._team, self._engine = team, engine if isinstance(engine, Interruptible) else None
        # On shared GPUs, the trainer's collectives and the engine's would wait for each other's time slices.
        sleeps = bool(self._engine and self._engine.sleeps)
        self._yields_gpus = not settings.rollout_gpus and (team.size > 1 or sleeps)
        self._pool, self._batches_in_hand, self._transcripts = None, 0, transcripts
        self._since: float | None = None
        self.generating_s = 0.0  # from the last `take` until its `settle`
        if (connection := producer.connection) and producer.own_part(range(settings.prompts_per_step)):
            piece_of = None if self._engine else task.sampling.max_response_len
            carrying = Carrying(connection, task.chat.length_of_turn, piece_of, transcripts, settings.routing_replay)
            self._pool = Pool(connection, carrying, task, lambda name: order.spares(name, 1)[0], settings.resample_tied)

    def take(self, step: int, count: int) -> tuple[list[Draw], list[Sample]]:
        """Gives the first rank a step's draws, and probes of the current weights."""
        producer, lead, taken = self._producer, lead_of(self._settings), None
        # Nothing is begun that the job's last step would leave over.
        wanted, self._since = min(batches_in_hand(lead), self._settings.steps - step), time.perf_counter()
        batches = {step + ahead: self._queue.begin(count) for ahead in range(self._batches_in_hand, wanted)}
        self._batches_in_hand += len(batches) - 1
        if pool := self._pool:
            new = [
                New(at, self._order.run(at, 1)[0], functools.partial(self._begin, at, meant_for))
                for meant_for, batch in batches.items()
                for at in producer.own_part(batch)
            ]
            share, probes = len(producer.own_part(range(count))), math.ceil(_PROBES / len(producer.drivers))
            taken = producer.attempt(lambda: pool.take(step, share, new, probes))
            self._transcripts.finish(taken.positions if taken else [])
        self._work_until_all_come()
        draws = producer.collect(taken.draws if taken else [Draw(), Draw()])
        self._queue.finish(at for part in self._team.gather(taken.positions if taken else []) for at in part)
        parts = self._team.collect(taken.probes if taken else [], producer.drivers)
        if self._yields_gpus:
            self.settle()
        return draws, [probe for part in parts for probe in part]

    def settle(self) -> None:
        """Generates until the trainer's ranks call this too, and then cuts the replies that are under way."""
        if self._since is None:
            return
        self._work_until_all_come()
        if self._pool:
            self._pool.hold()
        if self._team.generates:
            self._empty_engines()
        self.generating_s, self._since = time.perf_counter() - self._since, None

    def _begin(self, position: int, meant_for: int, step: int) -> int:
        """A resumed prompt keeps its deadline, unless that comes before the step for which its batch is meant."""
        lead = lead_of(self._settings)
        return self._transcripts.begin(position, step, meant_for - lead) + lead

    def _empty_engines(self) -> None:
        """Cuts replies until none is left, since a request that is in transit during one cut waits for the next."""
        pool, team, was_cut = self._pool, self._team, False
        while True:
            states = team.side.gather((bool(team.failures.first), bool(pool and not pool.is_quiet)))
            if any(failed for failed, _ in states) or not any(is_busy for _, is_busy in states):
                break
            if self._engine:
                self._engine.cut_replies()
                was_cut = True
            self._work_until(self._is_quiet_or_after(time.monotonic() + _BETWEEN_CUTS_S))
        if self._engine and was_cut:
            self._engine.resume()

    def _is_quiet_or_after(self, deadline: float) -> Callable[[], bool]:
        return lambda: not self._pool or self._pool.is_quiet or time.monotonic() > deadline

    def _work_until_all_come(self) -> None:
        with self._team.coming_together() as have_all_come:
            self._work_until(have_all_come)

    def _work_until(self, is_over: Callable[[], bool]) -> None:
        if pool := self._pool:
            self._producer.attempt(lambda: pool.work_until(is_over))
