"""Lets a server's death end the work of an event loop on the main thread."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from rollcall_runner.runtime.errors import ChildDied

T = TypeVar("T")


async def ended_by_deaths(work: Awaitable[T]) -> T:
    """Awaits `work`, and raises a `ChildDied` that has struck one of the loop's own callbacks.

    asyncio would only log it, and whatever that callback was to wake would wait on.
    """
    loop, task, deaths = asyncio.get_running_loop(), asyncio.current_task(), list[ChildDied]()

    def note(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if task and isinstance(death := context.get("exception"), ChildDied):
            deaths.append(death)
            task.cancel()
        else:
            loop.default_exception_handler(context)

    loop.set_exception_handler(note)
    try:
        return await work
    except asyncio.CancelledError:
        if deaths:
            raise deaths[0] from None
        raise
    finally:
        loop.set_exception_handler(None)
