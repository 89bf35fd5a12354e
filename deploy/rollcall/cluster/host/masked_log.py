"""Copies a command's output to a log, masking secrets before they reach the disk."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rollcall.spec.masking import Masker

_DRAINING_S = 10  # a process that is stuck in the GPU driver keeps the pipe open for ever


@contextmanager
def masked_log(log: Path, masker: Masker) -> Iterator[IO[bytes]]:
    reading, writing = os.pipe()
    copier = threading.Thread(target=_copy, args=(reading, log.open("ab", buffering=0), masker), daemon=True)
    copier.start()
    try:
        with os.fdopen(writing, "wb") as pipe:
            yield pipe
    finally:
        copier.join(_DRAINING_S)


def _copy(reading: int, log: IO[bytes], masker: Masker) -> None:
    with os.fdopen(reading, "rb", buffering=0), log:
        masker.copy(reading, log.fileno())
