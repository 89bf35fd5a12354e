"""Shows progress bars on the terminal of whoever submits, while all other output is captured."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any, TextIO, TypeVar

from rollcall.spec import TERMINAL_VARIABLE

T = TypeVar("T")
_QUIET_SECONDS = 1


def with_bar(rows: Iterable[T], title: str, total: int | None = None, unit: str = " rows") -> Iterable[T]:
    if not (terminal := _terminal()):
        return rows
    from tqdm import tqdm

    return tqdm(rows, title, total, leave=False, file=terminal, unit=unit, unit_scale=True, delay=_QUIET_SECONDS)


def bars_on_terminal() -> contextlib.AbstractContextManager[Any]:
    """Lets a library's own bars through, such as those of a download."""
    return contextlib.redirect_stderr(terminal) if (terminal := _terminal()) else contextlib.nullcontext()


@functools.cache
def _terminal() -> TextIO | None:
    descriptor = os.environ.get(TERMINAL_VARIABLE)
    return os.fdopen(int(descriptor), "w", errors="replace") if descriptor else None
