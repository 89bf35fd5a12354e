"""Runs the user's functions for the model's tool calls. Whatever goes wrong with a call is told to the model."""

from __future__ import annotations

import asyncio
import copy
import inspect
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.fit.user_tools import check_tools
from rollcall.spec import UserError
from rollcall.spec.masking import own_masker
from rollcall.spec.settings import RlToolCalls
from rollcall_runner.tasks import user_code
from rollcall_runner.tasks.chat.calls import Call, Schemas
from rollcall_runner.tasks.chat.tool_schemas import schema_of
from rollcall_runner.tasks.math_verify_threads import allow_math_verify_in_threads
from rollcall_runner.tasks.side_calls import call_aside

log = logging.getLogger(__name__)
_LONGEST_ERROR = 500  # characters


class Result(NamedTuple):
    text: str
    is_error: bool = False

    @classmethod
    def of_error(cls, cause: str) -> Result:
        """Makes a tool's result of an error. It masks secrets, which the sample's token ids would otherwise keep."""
        return cls(_encodable(f"Error: {own_masker().text(cause)[:_LONGEST_ERROR]}"), is_error=True)


@dataclass(frozen=True)
class Tools:
    functions: dict[str, Callable[..., Any]]
    schemas: Schemas
    project: Path
    limits: RlToolCalls
    _logged: set[tuple[str, str]] = field(default_factory=set)

    async def run(self, call: Call, slots: asyncio.Semaphore) -> Result:
        if not (function := self.functions.get(call.name)):
            return Result.of_error(f"there is no tool `{call.name}`, only {', '.join(self.functions)}.")
        try:
            inspect.signature(function).bind(**call.arguments)
        except TypeError as error:
            return Result.of_error(f"{call.name}: {error}.")
        arguments = copy.deepcopy(call.arguments)  # the sample keeps them as the model wrote them
        async with slots:
            outcome = await call_aside(lambda: function(**arguments), self.limits.timeout)
        if outcome is None:
            cause = f"{call.name} took over {self.limits.timeout:g} s."
            self._log_once(call.name, "late", f"The tool {cause} `tool-calls.timeout` sets that limit.")
            return Result.of_error(cause)
        if outcome.error is not None:
            return self._failed(call.name, outcome.error)
        try:
            return Result(_as_text(outcome.value))
        except (ValueError, TypeError, RecursionError) as error:  # such as a number of 5,000 digits
            return self._failed(call.name, error)

    def _failed(self, name: str, error: BaseException) -> Result:
        cause = f"{name} raised {user_code.describe(error)}"
        self._log_once(name, type(error).__name__, f"{user_code.where(error, self.project)}the tool {cause}.")
        return Result.of_error(cause)

    def _log_once(self, name: str, kind: str, message: str) -> None:
        if (name, kind) not in self._logged:
            self._logged.add((name, kind))
            log.warning("%s The model is told so, and rollout/tool_error_share counts such calls.", message[:1000])


def load_tools(name: str, limits: RlToolCalls, project: Path) -> Tools:
    check_tools(name, project)
    allow_math_verify_in_threads()
    named = getattr(user_code.import_module_of("tools", name, project), name.split(":")[1], None)
    listed: Sequence[Any] = named if isinstance(named, list | tuple) else [named]
    if not listed or not all(inspect.isfunction(each) or inspect.ismethod(each) for each in listed):
        raise UserError(f"`tools: {name}` is {user_code.excerpt(named)}. Make it a list of functions.")
    functions = {function.__name__: function for function in listed}
    if len(functions) < len(listed):
        raise UserError(f"two tools of `{name}` have one name, so the model could not tell them apart. Rename one.")
    return Tools(functions, [schema_of(function, _place_of(function)) for function in listed], project, limits)


def _place_of(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return f"{code.co_filename}:{code.co_firstlineno}"


def _as_text(value: Any) -> str:
    return _encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which a call's JSON may hold and the tokenizer would refuse."""
    return text.encode(errors="replace").decode()
