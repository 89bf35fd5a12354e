"""Runs rewards in a process of their own: pickled requests come on stdin, and JSON replies go to stdout.

A plain reward has the main thread and no running event loop, so that it may use signals and `asyncio.run`.
"""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import functools
import importlib
import inspect
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from rollcall_runner.runtime.interrupts import die_with_parent
from rollcall_runner.tasks import user_code
from rollcall_runner.tasks.rewards.described import described
from rollcall_runner.tasks.rewards.messages import SHOW_STACK, Answer, Call, Request, Start
from rollcall_runner.tasks.rewards.returned import Unusable, scores_of
from rollcall_runner.tasks.user_reads import note_reads


class _Channel:
    """Moves the pipes away from stdin and stdout, so that what a reward prints goes to the job's log."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._null = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._null, 0)
        os.dup2(2, 1)
        os.register_at_fork(after_in_child=self._let_go)

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(EOFError):
            while True:
                yield pickle.load(self._in)

    def send(self, number: int, answer: Answer) -> None:
        self._out.write(json.dumps([number, *answer]).encode() + b"\n")
        self._out.flush()

    def _let_go(self) -> None:
        """Detaches a forked child from the pipes, so that it neither answers for this process nor hides its death."""
        for file in (self._in, self._out):
            os.dup2(self._null, file.fileno(), inheritable=False)


class _Server:
    def __init__(self, channel: _Channel, project: Path) -> None:
        self._channel, self._project = channel, project
        self._functions: dict[str, Callable[..., Any]] = {}
        self._running: dict[int, asyncio.Task[None]] = {}

    def serve(self, requests: Iterator[Request]) -> None:
        for request in requests:
            if not request.call:
                self._channel.send(request.number, self._load(request.name))
            elif request.cancel_after:
                asyncio.run(self._serve_side_by_side(request, requests))
                return
            else:
                self._channel.send(request.number, self._call(request.name, request.call))

    def _load(self, name: str) -> Answer:
        module, _, attribute = name.partition(":")
        try:
            function = self._functions[name] = getattr(importlib.import_module(module), attribute)
            return Answer(described(function, name))
        except BaseException as error:
            return self._failure(error)._replace(fix=user_code.fix_for_import(error) or "Correct it.")

    def _call(self, name: str, call: Call) -> Answer:
        logged: dict[str, Any] = {}
        try:
            value = self._start(name, call, logged)
            if inspect.isawaitable(value):
                value = _own_loop().run_until_complete(value)
            return Answer(scores_of(value, call, logged))
        except BaseException as error:  # a reward may well call sys.exit
            return self._failure(error)
        finally:
            signal.alarm(0)  # one that it has left would go off in another sample's call

    def _start(self, name: str, call: Call, logged: dict[str, Any]) -> Any:
        hooks = {"log_metric": logged.__setitem__, "log_extra": lambda column, values: None}
        return self._functions[name](*call.positional, **call.named, **{hook: hooks[hook] for hook in call.hooks})

    async def _serve_side_by_side(self, first: Request, requests: Iterator[Request]) -> None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def begin(request: Request) -> None:
            self._running[request.number] = loop.create_task(self._await(request))

        def read() -> None:
            try:
                for request in requests:
                    loop.call_soon_threadsafe(begin, request)
            finally:
                loop.call_soon_threadsafe(ended.set)

        begin(first)
        threading.Thread(target=read, daemon=True).start()
        await ended.wait()

    async def _await(self, request: Request) -> None:
        task, call, logged, is_late = self._running[request.number], request.call, dict[str, Any](), False
        assert call

        def cancel() -> None:
            nonlocal is_late
            is_late = task.cancel()

        timer = asyncio.get_running_loop().call_later(request.cancel_after, cancel)
        try:
            value = self._start(request.name, call, logged)
            answer = Answer(scores_of(await value if isinstance(value, Awaitable) else value, call, logged))
        except BaseException as error:  # SystemExit would end the loop
            answer = self._failure(error)
        timer.cancel()
        del self._running[request.number]
        self._channel.send(request.number, Answer(traceback=answer.traceback, is_late=True) if is_late else answer)

    def _failure(self, error: BaseException) -> Answer:
        if isinstance(error, Unusable):
            return Answer(fault=error.cause, fix=error.fix)
        cause = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else None
        place = user_code.where(error, self._project)
        return Answer(None, cause or f"raised {user_code.describe(error)}", place=place, traceback=_traceback(error))


def _traceback(error: BaseException) -> str:
    own = error.__traceback__
    while own and own.tb_frame.f_code.co_filename == __file__:
        own = own.tb_next
    return "".join(traceback.format_exception(type(error), error, own))


@functools.cache
def _own_loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop of all calls, since a client that a module keeps is bound to the first."""
    return asyncio.new_event_loop()


def main() -> None:
    die_with_parent(signal.SIGKILL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # some sites send the time warning to every process
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    faulthandler.enable()
    faulthandler.register(SHOW_STACK, all_threads=False, chain=True)
    channel = _Channel()
    requests = iter(channel)
    start: Start | None = next(requests, None)
    if start:
        if start.reads:
            note_reads(*start.reads)
        sys.path.insert(0, str(start.project))
        _Server(channel, start.project).serve(requests)


if __name__ == "__main__":
    main()
