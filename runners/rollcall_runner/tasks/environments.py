"""Runs the user's `module:Class`, which answers the model's turns. There is one instance for each sample."""

from __future__ import annotations

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollcall.fit.user_modules import check_environment
from rollcall.spec import UserError
from rollcall.spec.settings import RlEnvironment
from rollcall_runner.tasks import user_code
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.data.messages import Messages
from rollcall_runner.tasks.math_verify_threads import allow_math_verify_in_threads
from rollcall_runner.tasks.side_calls import call_aside
from rollcall_runner.tasks.user_code import UserCodeFailed


@dataclass(frozen=True)
class Environment:
    make: Callable[..., Any]
    project: Path
    max_turns: int
    max_turn_len: int | None
    timeout: float
    concurrency: int
    arguments: Mapping[str, Any] = field(default_factory=dict)
    takes_row: bool = False


def load_environment(options: RlEnvironment, project: Path) -> Environment:
    arguments = options.args or {}
    check_environment(options.class_, project, arguments=arguments)
    allow_math_verify_in_threads()
    make = user_code.import_named("environment", "class", options.class_, project)
    limits = options.max_turns, options.max_turn_len, options.timeout, options.concurrency
    signature = inspect.signature(make)
    takes_row = "row" in list(signature.parameters)[2:]  # the first two go by position, whatever they are called
    try:
        signature.bind(None, None, **arguments, **({"row": None} if takes_row else {}))
    except TypeError as error:
        cause = f"{options.class_} cannot be made from the messages, the answer and `environment.args`: {error}."
        raise UserError(f"{cause} Correct them, or its `__init__`.") from error
    return Environment(make, project, *limits, arguments, takes_row)


class Instance:
    """Runs one sample's environment, whose methods may be plain or `async`."""

    def __init__(self, environment: Environment, problem: Problem, slots: asyncio.Semaphore) -> None:
        self.environment, self._problem, self._slots = environment, problem, slots
        self._made: Any = None

    async def step(self, reply: str) -> Messages:
        """Returns the environment's answer to a reply. An empty answer ends the conversation."""
        if self._made is None:
            environment, problem = self.environment, self._problem
            named = {**environment.arguments, **({"row": problem.row} if environment.takes_row else {})}
            messages, answer, named = copy.deepcopy((problem.messages, problem.answer, named))
            self._made = await self._call("__init__", lambda: environment.make(messages, answer, **named))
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
        async with self._slots:
            outcome = await call_aside(action, self.environment.timeout)
        if outcome is None:
            raise self.failure(f"{method} took over {self.environment.timeout:g} s", "Raise `environment.timeout`.")
        value, error = outcome
        if error:
            line = user_code.where(error, self.environment.project)
            raise self.failure(
                f"{method} raised {user_code.describe(error)}", "Make it take any text.", line
            ) from error
        return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
