"""Imports the user's `module:name`, and calls it within a time limit."""

from __future__ import annotations

import importlib
import math
import numbers
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall.spec.masking import own_masker

_OURS = str(Path(__file__).parent)
_TIME_IS_UP = signal.SIGVTALRM  # math-verify, and many a reward, take SIGALRM for themselves


class UserCodeFailed(UserError):
    """The user's code failed for one sample. `on-failure` says whether the job goes on."""

    def __init__(self, part: str, message: str) -> None:
        super().__init__(message)
        self.part = part  # reward or environment


class TimeIsUp(BaseException):
    """The time limit has passed. This must get past the `except Exception` of the code that it interrupts."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Limits the main thread's time. It interrupts Python code and waits, but not one long call into a C library."""
    running = True

    def interrupt(*_: object) -> None:
        if running:
            raise TimeIsUp

    signal.signal(_TIME_IS_UP, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), _TIME_IS_UP))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        running = False
        timer.cancel()


def finite_number(value: Any) -> float | None:
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def import_named(part: str, kind: str, name: str, project: Path) -> Any:
    """Imports the function or class, as `kind` says, that the setting `part` names."""
    module, attribute = import_module_of(part, name, project), name.split(":")[1]
    found = getattr(module, attribute, None)
    if not callable(found):
        raise UserError(f"{module.__file__}: there is no {kind} `{attribute}` in it. Correct `{part}: {name}`.")
    return found


def import_module_of(part: str, name: str, project: Path) -> Any:
    if str(project) not in sys.path:
        sys.path.insert(0, str(project))
    try:
        return importlib.import_module(name.split(":")[0])
    except Exception as error:
        raise UserError(f"{where(error, project)}importing the {part} {name} raised {describe(error)}") from error


def where(error: BaseException, folder: Path) -> str:
    """Returns the deepest line of the user's own code in an error's traceback."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(folder)]
    own = [f for f in frames if "site-packages" not in f.filename and not f.filename.startswith(_OURS)]
    return f"{own[-1].filename}:{own[-1].lineno}: " if own else ""


def excerpt(value: Any) -> str:
    """Shortens a value for a message. It masks first, since a secret that is cut in two is no longer found."""
    return own_masker().text(repr(value))[:200]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
