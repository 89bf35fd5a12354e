"""Keeps the processes that run rewards. One that is late is killed with its children, and a new one takes its place."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import pickle
import signal
import sys
from collections.abc import Collection
from subprocess import PIPE

from rollcall_runner.runtime.interrupts import exit_ending
from rollcall_runner.tasks.rewards.messages import SHOW_STACK, Answer, Call, Request, Start

_PROGRAM = "rollcall_runner.tasks.rewards.worker"
_LONGEST_ANSWER = 2**30  # bytes
_GRACE_S = 2  # to flush its files at the job's end, or to finish a coroutine that was cancelled
_STACK_S = 0.2
_RERUNS_AT_ONCE = 8


class _Worker:
    def __init__(self, start: Start) -> None:
        self._numbers, self._waiting = itertools.count(), dict[int, asyncio.Future[Answer]]()
        self._loaded: dict[str, asyncio.Future[Answer]] = {}
        self._process: asyncio.subprocess.Process | None = None
        self._unsent = [pickle.dumps(start)]
        self.ended = asyncio.create_task(self._run())

    async def load(self, name: str) -> Answer:
        """Imports a reward, once. That may take long, and counts against no sample's time."""
        return await asyncio.shield(self.begin_loading(name))

    def begin_loading(self, name: str) -> asyncio.Future[Answer]:
        if name not in self._loaded:
            self._loaded[name] = self.ask(name, None)
        return self._loaded[name]

    def ask(self, name: str, call: Call | None, cancel_after: float = 0) -> asyncio.Future[Answer]:
        answer, number = asyncio.get_running_loop().create_future(), next(self._numbers)
        if self.ended.done():
            answer.set_result(self.ended.result())
            return answer
        self._unsent.append(pickle.dumps(Request(number, name, call, cancel_after)))
        self._waiting[number] = answer
        self._flush()
        return answer

    async def stop(self, patience: float = 0, show_stack: bool = False) -> None:
        if self._process and self._process.stdin and not self.ended.done():
            self._process.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, SHOW_STACK if show_stack else 0)
            await asyncio.wait([self.ended], timeout=patience)
        self.ended.cancel()
        await asyncio.wait([self.ended])

    def _flush(self) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(b"".join(self._unsent))
            self._unsent.clear()

    async def _run(self) -> Answer:
        """Hands out the answers. The failure that it returns is that of every call which gets none."""
        cause = "its process was stopped"
        try:
            process = self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-m", _PROGRAM),
                stdin=PIPE,
                stdout=PIPE,
                limit=_LONGEST_ANSWER,
                start_new_session=True,
            )
            self._flush()
            assert process.stdout
            while (line := await process.stdout.readline()).endswith(b"\n"):
                number, *fields = json.loads(line)
                if not (answer := self._waiting.pop(number)).done():
                    answer.set_result(Answer(*fields))
        except (OSError, ValueError) as error:
            cause = f"its process could not be run ({error})"
        except asyncio.CancelledError:
            pass
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(asyncio.CancelledError):
                cause = f"its process {exit_ending(await self._process.wait())}"
        failure = Answer(fault=f"never returned: {cause}", fix="The job's log has its last output.")
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(failure)
        return failure


class Pool:
    """Gives each call a process to itself."""

    def __init__(self, start: Start, size: int) -> None:
        self._start, self._size, self._slots = start, size, asyncio.Semaphore(size)
        self._all: list[_Worker] = []
        self._idle: list[_Worker] = []

    def fill(self, names: Collection[str]) -> None:
        """Starts all workers, which import these rewards meanwhile."""
        self._idle[:0] = [self._new() for _ in range(self._size - len(self._all))]
        for worker, name in itertools.product(self._idle, names):
            worker.begin_loading(name)

    async def call(self, name: str, call: Call | None, timeout: float = 0) -> Answer:
        """Has a worker call a reward or, if `call` is None, describe it."""
        async with self._slots:
            self._idle = [worker for worker in self._idle if not worker.ended.done()]
            worker = self._idle.pop() if self._idle else self._new()
            try:
                if (answer := await worker.load(name)).fault or not call:
                    return answer
                if (await asyncio.wait([asked := worker.ask(name, call)], timeout=timeout))[0]:
                    return asked.result()
                await worker.stop(_STACK_S, show_stack=True)
                return Answer(is_late=True)
            except asyncio.CancelledError:
                await worker.stop()
                raise
            finally:
                self._idle.append(worker)

    async def close(self) -> None:
        await asyncio.gather(*(worker.stop(_GRACE_S) for worker in self._all))

    def _new(self) -> _Worker:
        self._all = [*(worker for worker in self._all if not worker.ended.done()), _Worker(self._start)]
        return self._all[-1]


class AsyncWorker:
    """Runs the calls to one `async` reward in one process.

    If that dies or hangs, any of its calls may be the cause. So each runs again alone, where only its own fault counts.
    """

    def __init__(self, start: Start, size: int) -> None:
        self._start, self._slots, self._alone = start, asyncio.Semaphore(size), Pool(start, _RERUNS_AT_ONCE)
        self._worker: _Worker | None = None

    def fill(self, names: Collection[str]) -> None:
        for name in names:
            self._living().begin_loading(name)

    async def call(self, name: str, call: Call, timeout: float) -> Answer:
        async with self._slots:
            worker = self._living()
            if (loaded := await worker.load(name)).fault:
                return loaded
            if not (await asyncio.wait([asked := worker.ask(name, call, timeout)], timeout=timeout + _GRACE_S))[0]:
                await worker.stop(_STACK_S, show_stack=True)
            if worker.ended.done() and asked.result() is worker.ended.result():
                return await self._alone.call(name, call, timeout)
            return asked.result()

    async def close(self) -> None:
        await asyncio.gather(self._alone.close(), *([self._worker.stop(_GRACE_S)] if self._worker else []))

    def _living(self) -> _Worker:
        if not self._worker or self._worker.ended.done():
            self._worker = _Worker(self._start)
        return self._worker
