"""Fuses functions of packed tokens on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def fused(function: Callable[..., Any], by_token: list[torch.Tensor], *others: Any) -> Any:
    """Calls `function(*by_token, *others)`. In 16 bits on a GPU it is compiled, for any number of tokens."""
    if not by_token[0].is_cuda or by_token[0].dtype == torch.float32 or torch.compiler.is_compiling():
        return function(*by_token, *others)
    for tensor in by_token:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled(function)(*by_token, *others)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles lazily, since the import takes seconds."""
    # A second model, such as a teacher, would make the other sizes dynamic too, on which Inductor can fail.
    return torch.compile(function, dynamic=False)
