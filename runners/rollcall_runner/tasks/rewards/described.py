"""Describes an imported reward for the job, which builds its calls but never imports it."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from rollcall.fit.user_modules import Function
from rollcall.fit.user_rewards import Signature, signature_of


def described(function: Callable[..., Any], name: str) -> tuple[Signature | None, bool]:
    """Returns a reward's signature, or None if that hides behind `*args`, and whether the reward is `async`."""
    inner = inspect.unwrap(getattr(function, "func", function))  # a partial's function
    inner = inner if inspect.isroutine(inner) else type(inner).__call__
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # written in C
        return None, is_async

    def of_kind(*kinds: object) -> list[str]:
        return [each.name for each in parameters if each.kind in kinds]

    positional = of_kind(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    keyword_only, has_args = of_kind(Parameter.KEYWORD_ONLY), bool(of_kind(Parameter.VAR_POSITIONAL))
    if has_args and not (positional or keyword_only):
        return None, is_async
    code = getattr(inner, "__code__", None)
    signature = _from_source(inner)._replace(
        place=f"{code.co_filename}:{code.co_firstlineno}" if code else name,
        positional=positional,
        keyword_only=keyword_only,
        required=[e.name for e in parameters if e.default is Parameter.empty and e.name in positional + keyword_only],
        has_args=has_args,
        has_kwargs=bool(of_kind(Parameter.VAR_KEYWORD)),
    )
    return signature, is_async


def _from_source(function: Callable[..., Any]) -> Signature:
    """Reads a function's signature from its source, which alone tells what the body reads."""
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        node = None
    return signature_of(node, "") if isinstance(node, Function) else Signature("", ())
