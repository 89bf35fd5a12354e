"""Copies a command's output to a log, masking secrets before they reach the disk."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rollcall.spec.masking import Masker

_LONGEST_LINE = 2**20
_OVERLAP = 2**14  # of a longer line this much is kept back, since a secret may have begun in it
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
    held, more = b"", True
    with os.fdopen(reading, "rb", buffering=0) as pipe, log:
        while more:
            more = bool(block := pipe.read(2**16))
            held = masker.data(held + block)
            end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1 if more else len(held)
            if len(held) - end > _LONGEST_LINE:
                end = len(held) - _OVERLAP
            with suppress(OSError):  # a full disk must not block the command
                log.write(held[:end])
            held = held[end:]
