"""Keeps torch out of the programs that run on a login node."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _WithoutTorch(PathFinder):
    """Hides torch from transformers, which would import it and so take many times as long as the program itself.

    A None in `sys.modules` would not do: `datasets` takes it for a torch that is imported.
    """

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """Keeps torch out of this process for good, and libraries' chatter out of the answer on stdout."""
    sys.meta_path[sys.meta_path.index(PathFinder)] = _WithoutTorch
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    with contextlib.redirect_stdout(sys.stderr):
        yield
