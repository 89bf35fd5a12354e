"""The user's `module:name`: judged from its source, imported, and called within a time limit."""

from __future__ import annotations

import ast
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

_TIME_IS_UP = signal.SIGVTALRM  # math-verify, and many a reward, take SIGALRM for themselves


class UserCodeFailed(UserError):
    """For one sample. `on-failure` says whether the job goes on."""

    def __init__(self, part: str, message: str) -> None:
        super().__init__(message)
        self.part = part  # reward or environment


class TimeIsUp(BaseException):
    """It must get past the `except Exception` of the code that it interrupts."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """For the main thread. It interrupts Python code and waits, but not one long call into a C library."""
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
    """`part` is the setting, and `kind` is function or class."""
    module_name, attribute = name.split(":")
    if str(project) not in sys.path:
        sys.path.insert(0, str(project))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(f"{where(error, project)}importing the {part} {name} raised {describe(error)}") from error
    found = getattr(module, attribute, None)
    if not callable(found):
        raise UserError(f"{module.__file__}: there is no {kind} `{attribute}` in it. Correct `{part}: {name}`.")
    return found


def read_source(part: str, name: str, project: Path) -> tuple[Path, ast.Module]:
    """Without running it: its imports may exist only inside the image."""
    stem = project.joinpath(*name.split(":")[0].split("."))
    path = next((file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()), None)
    if path is None:
        raise UserError(f"{part} {name}: there is no file {stem}.py. The module's path starts at the project's root.")
    try:
        return path, ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path}:{getattr(error, 'lineno', 1)}: the {part}'s file is not Python: {error}") from error


def functions_in(block: ast.Module | ast.ClassDef) -> dict[str, ast.FunctionDef | ast.AsyncFunctionDef]:
    return {node.name: node for node in block.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}


def may_take(function: ast.FunctionDef | ast.AsyncFunctionDef, count: int) -> bool:
    """Whether a plain call with so many arguments could work."""
    arguments = function.args
    positional = len(arguments.posonlyargs) + len(arguments.args)
    return bool(function.decorator_list) or (
        isinstance(function, ast.FunctionDef)
        and positional - len(arguments.defaults) <= count
        and (positional >= count or arguments.vararg is not None)
        and None not in arguments.kw_defaults
    )


def may_bind(tree: ast.Module, name: str) -> bool:
    """Whether an import, an assignment or a conditional definition could give the module this name."""
    return any(
        (isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*"))
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
        or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)
        for node in ast.walk(tree)
    )


def where(error: BaseException, folder: Path) -> str:
    """The deepest line of the user's own code."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(folder)]
    own = [f for f in frames if "site-packages" not in f.filename and Path(f.filename).parent != Path(__file__).parent]
    return f"{own[-1].filename}:{own[-1].lineno}: " if own else ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
