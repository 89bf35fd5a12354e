"""Gives an engine that generates whole batches the interface of one that takes single requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from rollcall_runner.rollout.engine import Completion, Request

_GATHERING_S = 0.002


class Lockstep:
    """Starts a batch when every open session has asked, so that samples do not depend on who asked first.

    Requests that may be cut belong to no session. Whichever of them have arrived form a batch of their own.
    """

    retries = 0

    def __init__(self, generate: Callable[[list[Request]], list[Completion]], reseed: Callable[[str], object]) -> None:
        self._generate, self._reseed = generate, reseed
        self._open = 0
        self._waiting: list[tuple[Request, asyncio.Future[Completion]]] = []
        self._free: list[tuple[Request, asyncio.Future[Completion]]] = []

    def begin_sessions(self, count: int, seed: str) -> None:
        self._open, self._waiting = count, []
        self._reseed(seed)

    async def generate(self, request: Request) -> Completion:
        reply: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        if request.may_be_cut:
            self._free.append((request, reply))
            await asyncio.sleep(_GATHERING_S)
            if not reply.done():
                batch, self._free = self._free, []
                self._run(batch)
            return await reply
        self._waiting.append((request, reply))
        self._run_if_all_wait()
        await asyncio.sleep(0)  # this keeps the last session that asked from going on first
        return await reply

    def end_session(self) -> None:
        self._open -= 1
        self._run_if_all_wait()

    def _run_if_all_wait(self) -> None:
        if self._waiting and len(self._waiting) == self._open:
            batch, self._waiting = self._waiting, []
            self._run(batch)

    def _run(self, batch: list[tuple[Request, asyncio.Future[Completion]]]) -> None:
        batch = sorted(batch, key=lambda pair: pair[0].session)
        for (_, reply), completion in zip(batch, self._generate([request for request, _ in batch]), strict=True):
            reply.set_result(completion)
