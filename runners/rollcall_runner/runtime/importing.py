"""Spares large imports the garbage collector. Standard library only, because vLLM's Python imports this file too."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Collects nothing meanwhile, and keeps later collections from scanning what was made.

    Modules last as long as the process. Scanning them takes an eighth of the imports' time, and 0.2 s in each full
    collection after that.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
