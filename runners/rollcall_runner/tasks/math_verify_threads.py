"""Lets tools and environments use math-verify, which limits its time with SIGALRM and so fails in other threads.

Its timed calls are sent to the main thread. Running them unlimited would not do: `9^{9^{9}}` holds the interpreter's
lock, and only a signal interrupts it.
"""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_main_loop: asyncio.AbstractEventLoop | None = None


def send_timed_calls_to(loop: asyncio.AbstractEventLoop) -> None:
    """Names the main thread's event loop, on which math-verify's timed calls are then run."""
    global _main_loop
    _main_loop = loop


@functools.cache
def allow_math_verify_in_threads() -> None:
    if not importlib.util.find_spec("math_verify"):
        return
    from math_verify.utils import timeout

    def anywhere(timeout_seconds: int | None = 10) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return lambda function: functools.partial(_on_main_thread, timeout(timeout_seconds)(function))

    for name, module in list(sys.modules.items()):
        if name.startswith("math_verify.") and getattr(module, "timeout", None) is timeout:
            vars(module)["timeout"] = anywhere


def _on_main_thread(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    from math_verify.errors import TimeoutException

    if _main_loop is None or threading.current_thread() is threading.main_thread():
        return function(*arguments, **keywords)
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(function(*arguments, **keywords))
        except (Exception, TimeoutException) as error:
            result.set_exception(error)

    _main_loop.call_soon_threadsafe(run)
    return result.result()
