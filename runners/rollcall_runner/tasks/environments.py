"""Runs the user's `module:Class`, which answers the model's turns. There is one instance for each sample."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.fit.user_modules import check_environment
from rollcall.spec.settings import RlEnvironment
from rollcall_runner.tasks import user_code
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.data.messages import Messages
from rollcall_runner.tasks.user_code import UserCodeFailed


@dataclass(frozen=True)
class Environment:
    make: Callable[[Messages, Any], Any]
    project: Path
    max_turns: int
    max_turn_len: int | None
    timeout: float
    concurrency: int


def load_environment(options: RlEnvironment, project: Path) -> Environment:
    check_environment(options.class_, project)
    make = user_code.import_named("environment", "class", options.class_, project)
    limits = options.max_turns, options.max_turn_len, options.timeout, options.concurrency
    return Environment(make, project, *limits)


class Instance:
    """Runs one sample's environment. Each call has its own thread, so that a slow tool delays only that sample."""

    def __init__(self, environment: Environment, problem: Problem, slots: asyncio.Semaphore) -> None:
        self._environment, self._problem, self._slots = environment, problem, slots
        self._made: Any = None

    async def step(self, reply: str) -> Messages:
        """Returns the environment's answer to a reply. An empty answer ends the conversation."""
        if self._made is None:
            arguments = copy.deepcopy((self._problem.messages, self._problem.answer))
            self._made = await self._call("__init__", lambda: self._environment.make(*arguments))
        said = await self._call("step", lambda: self._made.step(reply))
        if isinstance(said, str):
            return [{"role": "user", "content": said}]
        messages = [] if said is None else said if isinstance(said, list) else [said]
        if not all(map(_is_message, messages)):
            raise self.failure(
                f"step returned {user_code.excerpt(said)}", "Return text, `{role, content}` messages, or None."
            )
        return copy.deepcopy(messages)  # the environment may go on to change its own

    async def reward(self) -> float | None:
        """Returns the environment's reward, or None where the class leaves that to the job's `reward`."""
        if not callable(getattr(type(self._made), "reward", None)):
            return None
        value = await self._call("reward", self._made.reward)
        if (number := user_code.finite_number(value)) is None:
            raise self.failure(f"reward returned {user_code.excerpt(value)}", "Return a finite number.")
        return number

    async def close(self) -> None:
        if hasattr(self._made, "close"):
            await self._call("close", self._made.close)

    def failure(self, cause: str, fix: str, line: str = "") -> UserCodeFailed:
        message = f"{line}the environment's {cause}, for the prompt at {self._problem.place}. {fix}"
        return UserCodeFailed("environment", message)

    async def _call(self, method: str, action: Callable[[], Any]) -> Any:
        outcome: Future[tuple[Any, BaseException | None]] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result((action(), None))
            except BaseException as error:  # a tool may well call sys.exit
                outcome.set_result((None, error))

        async with self._slots:
            # Not a pool's thread: one that never returns would keep its place there, and the process from exiting.
            threading.Thread(target=run, daemon=True).start()
            awaited = asyncio.wrap_future(outcome)
            try:
                await asyncio.wait([awaited], timeout=self._environment.timeout)
            finally:
                awaited.cancel()  # the loop may be closed by the time that a late call returns
        if not outcome.done():
            raise self.failure(f"{method} took over {self._environment.timeout:g} s", "Raise `environment.timeout`.")
        value, error = outcome.result()
        if error:
            line = user_code.where(error, self._environment.project)
            raise self.failure(
                f"{method} raised {user_code.describe(error)}", "Make it take any text.", line
            ) from error
        return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
