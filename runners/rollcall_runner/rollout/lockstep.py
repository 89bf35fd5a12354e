"""Gives an engine that generates whole batches the interface of one that takes single requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from rollcall_runner.rollout.engine import Completion, Request


class Lockstep:
    """Starts a batch when every open session has asked, so that samples do not depend on who asked first."""

    retries = 0

    def __init__(self, generate: Callable[[list[Request]], list[Completion]], reseed: Callable[[str], object]) -> None:
        self._generate, self._reseed = generate, reseed
        self._open = 0
        self._waiting: list[tuple[Request, asyncio.Future[Completion]]] = []

    def begin_sessions(self, count: int, seed: str) -> None:
        self._open, self._waiting = count, []
        self._reseed(seed)

    async def generate(self, request: Request) -> Completion:
        reply: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, reply))
        self._run_if_all_wait()
        await asyncio.sleep(0)  # the last to ask is not the first to go on
        return await reply

    def end_session(self) -> None:
        self._open -= 1
        self._run_if_all_wait()

    def _run_if_all_wait(self) -> None:
        if self._waiting and len(self._waiting) == self._open:
            batch, self._waiting = sorted(self._waiting, key=lambda pair: pair[0].session), []
            for (_, reply), completion in zip(batch, self._generate([request for request, _ in batch]), strict=True):
                reply.set_result(completion)
