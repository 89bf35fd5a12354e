"""Imports the user's `module:name`, and words its failures."""

from __future__ import annotations

import importlib
import math
import numbers
import sys
import traceback
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall.spec.masking import own_masker

_OURS = str(Path(__file__).parent)


class UserCodeFailed(UserError):
    """The user's code failed for one sample. `on-failure` says whether the job goes on."""

    def __init__(self, part: str, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.part = part  # reward or environment
        self.traceback = traceback  # from another process


def finite_number(value: Any) -> float | None:
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    try:
        return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
    except OverflowError:  # a whole number of over 308 digits
        return None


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
        cause = f"{where(error, project)}importing the {part} {name} raised {describe(error)}"
        raise UserError(f"{cause}. {fix}" if (fix := fix_for_import(error)) else cause) from error


def fix_for_import(error: BaseException) -> str | None:
    """Returns the advice for an import that failed on a missing library, or None for any other error."""
    if not isinstance(error, ModuleNotFoundError):
        return None
    return f"Install its package for {sys.executable}. A container gets it from `rollcall images add PACKAGE`."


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
