"""Runs each of a job's rewards where it belongs: at once, in a worker process, or in the sandbox.

The processes are tended by an event loop on a thread of its own, so their time limits hold whatever the job's does.
"""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rollcall.fit.user_rewards import Signature, arguments_for, check_rewards, read_signature
from rollcall.spec import UserError
from rollcall.spec.algorithms import NO_REWARD
from rollcall.spec.masking import own_masker
from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks import user_reads
from rollcall_runner.tasks.rewards import built_in, calls, gym
from rollcall_runner.tasks.rewards.attempt import Attempt, Score
from rollcall_runner.tasks.rewards.code_tests import python_tests
from rollcall_runner.tasks.rewards.messages import Answer, Call, Start
from rollcall_runner.tasks.rewards.row_checks import check_row
from rollcall_runner.tasks.rewards.sandbox import check_sandbox
from rollcall_runner.tasks.rewards.workers import AsyncWorker, Pool
from rollcall_runner.tasks.user_code import UserCodeFailed, excerpt

T = TypeVar("T")
log = logging.getLogger(__name__)
_MATH = f"{built_in.__name__}:math_reward"
_MATH_S = 600  # SymPy's calls have shorter limits of their own
_GYM, _GYM_S = f"{gym.__name__}:gym_reward", 60
_ASYNC_AT_ONCE, _SANDBOXES_AT_ONCE = 64, 4
_LONGEST_FAULT = 2000  # characters


class _Function(NamedTuple):
    signature: Signature
    workers: Pool | AsyncWorker


class Panel:
    def __init__(self, names: list[str], settings: RlSettings, project: Path) -> None:
        """Imports the rewards in a worker, and raises UserError if one could never be called."""
        self._names, self._settings, self._arguments = names, settings, settings.reward_args or {}
        self._start, self._functions = Start(project, user_reads.watched()), dict[str, _Function]()
        self.steps, at_once = settings.steps, settings.reward_concurrency
        self._plain = Pool(self._start, at_once or 1)
        self._built_in = Pool(self._start, min(at_once or 1, len(os.sched_getaffinity(0))))
        self._sandboxes = asyncio.Semaphore(at_once or _SANDBOXES_AT_ONCE)
        self._loop, self._calls = asyncio.new_event_loop(), set[Any]()
        self._thread = threading.Thread(target=self._tend, daemon=True, name="reward-workers")
        self._thread.start()
        try:
            functions = {name: self._function(name).signature if ":" in name else None for name in names}
            check_rewards(functions, self._arguments)
            if "python-tests" in names:
                check_sandbox()
        except BaseException:
            self.close()
            raise

    def start_workers(self) -> None:
        built_ins = [code for name, code in (("math", _MATH), ("reasoning-gym", _GYM)) if name in self._names]
        names: dict[Pool | AsyncWorker, list[str]] = {self._built_in: built_ins} if built_ins else {}
        for name, function in self._functions.items():
            names.setdefault(function.workers, []).append(name)
        for workers, its_names in names.items():
            self._loop.call_soon_threadsafe(workers.fill, its_names)

    def close(self) -> None:
        self._wait_for(self._stop_workers())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def takes_batches(self, name: str) -> bool:
        return ":" in name and calls.takes_batches(self._function(name).signature)

    async def score(self, name: str, attempts: Sequence[Attempt]) -> list[Score | None]:
        """Scores one attempt, or those of one prompt where the reward takes batches."""
        first, settings = attempts[0], self._settings
        signature, workers = self._function(name) if ":" in name else (None, self._built_in)
        arguments = arguments_for(name, signature, self._arguments)
        check_row(first.problem, name, signature, arguments)  # before the queue, not every signature can be read
        if name == NO_REWARD:
            return [Score(0.0, {})]
        if name == "exact":
            return [Score(built_in.exact_reward(first.reply, first.problem), {})]
        if name == "length-penalty":
            return [Score(built_in.length_penalty(len(first.ids), settings.max_response_len, **arguments), {})]
        if name == "python-tests":
            return [await self._aside(python_tests(first, self._sandboxes, **arguments))]
        if signature:
            code, call = name, calls.call_of(signature, attempts, arguments, self.steps)
            timeout = settings.reward_timeout * len(attempts)
        elif name == "reasoning-gym":
            code, call, timeout = _GYM, Call((first.reply, gym.gym_entry(first.problem)), {}), _GYM_S
        else:
            code, call, timeout = _MATH, Call((first.reply, built_in.math_answers(first.problem)), arguments), _MATH_S
        answer = await self._aside(workers.call(code, call, timeout))
        if answer.is_late and code == _GYM:  # its scorers work out what they are given, such as 9**9**9
            return [Score(0.0, {"scorer_timed_out": 1.0})]
        if answer.fault or answer.is_late:
            raise _failure(answer, signature.place if signature else name, first, timeout)
        return [each and Score(*each) for each in answer.value]

    def _function(self, name: str) -> _Function:
        if name not in self._functions:
            written = read_signature(name, self._start.project, decorated=True)
            answer = self._wait_for(self._plain.call(name, None))
            if answer.traceback:
                log.info("Importing the reward failed.\n%s", answer.traceback)
            if answer.fault:
                raise UserError(f"{answer.place}importing the reward {name} {answer.fault}. {answer.fix}")
            fields, is_async = answer.value
            signature = Signature(*fields) if fields else written or Signature(name, (), has_args=True)
            at_once = self._settings.reward_concurrency or _ASYNC_AT_ONCE
            self._functions[name] = _Function(signature, AsyncWorker(self._start, at_once) if is_async else self._plain)
        return self._functions[name]

    def _tend(self) -> None:
        # Workers inherit the mask, so Slurm's time warning cannot end one before it has chosen to ignore it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        self._loop.run_forever()

    async def _stop_workers(self) -> None:
        pools = {self._plain, self._built_in, *(function.workers for function in self._functions.values())}
        for task in (unfinished := list(self._calls)):
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await asyncio.gather(*(pool.close() for pool in pools))

    def _aside(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        async def noted() -> T:
            self._calls.add(task := asyncio.current_task())
            try:
                return await work
            finally:
                self._calls.remove(task)

        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(noted(), self._loop))

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _failure(answer: Answer, place: str, attempt: Attempt, timeout: float) -> UserCodeFailed:
    cause, fix = own_masker().text(answer.fault)[:_LONGEST_FAULT], answer.fix
    if answer.is_late:
        cause, fix = f"took over {timeout:g} s", "Raise `reward-timeout`."
    sample = f"the prompt at {attempt.problem.place} and the completion {excerpt(attempt.reply.text)}"
    message = f"{answer.place or f'{place}: '}the reward {cause}, for {sample}. {fix}"
    return UserCodeFailed("reward", message, answer.traceback)
