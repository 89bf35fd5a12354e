"""Calls tools and environments beside the job's event loop, so that a slow one delays only its own sample."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from rollcall_runner.tasks.math_verify_threads import send_timed_calls_to

_SLICES = 50


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


async def call_aside(action: Callable[[], Any], timeout: float) -> Outcome | None:
    """Calls `action` in a thread, and awaits what it returns if that can be awaited. Returns None if it is late.

    A late coroutine is cancelled. A late thread cannot be, and is left running.

    The limit is waited for in slices, so that a halt of the job's loop uses up only one. The loop halts for training
    and for other samples' math-verify calls, and such a call of this one's waits as long.
    """
    send_timed_calls_to(asyncio.get_running_loop())
    outcome: Future[Outcome] = Future()
    outcome.set_running_or_notify_cancel()
    given_up: Future[None] = Future()
    users_loop = _users_loop()

    async def finish(pending: Awaitable[Any]) -> None:
        try:
            outcome.set_result(Outcome(await pending))
        except BaseException as error:  # SystemExit would end the loop
            outcome.set_result(Outcome(error=error))

    def run() -> None:
        try:
            value = action()
        except BaseException as error:  # a tool may well call sys.exit
            outcome.set_result(Outcome(error=error))
            return
        if inspect.isawaitable(value):
            running = asyncio.run_coroutine_threadsafe(finish(value), users_loop)
            given_up.add_done_callback(lambda _: running.cancel())
        else:
            outcome.set_result(Outcome(value))

    # Not a pool's thread: one that never returns would keep its place there, and the process from exiting.
    threading.Thread(target=run, daemon=True).start()
    awaited = asyncio.wrap_future(outcome)
    try:
        for _ in range(_SLICES):
            await asyncio.wait([awaited], timeout=timeout / _SLICES)
            if outcome.done():
                return outcome.result()
        return None
    finally:
        awaited.cancel()  # the loop may be closed by the time that a late call returns
        given_up.set_result(None)


@functools.cache
def _users_loop() -> asyncio.AbstractEventLoop:
    """Starts the one loop of all their coroutines. On the job's own, one that blocks would halt every time limit."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # from a task that the user's code has started
                loop.run_forever()

    threading.Thread(target=run, daemon=True, name="user-coroutines").start()
    return loop
