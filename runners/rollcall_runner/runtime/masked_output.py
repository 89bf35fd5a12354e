"""Masks the secrets in each line of a program's output before it reaches the log.

It is a process, so that it also gets what libraries print in C, and the last lines of a program that is killed.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import subprocess
import sys
from typing import IO

from rollcall.spec.masking import own_masker

_LONGEST_LINE = 2**20
_OVERLAP = 2**16  # of a longer line, so much is kept back, since a secret may begin in it
DRAIN_S = 2


def start_filter(log: IO[bytes] | int) -> subprocess.Popen[bytes] | None:
    """Starts a filter that masks its `stdin` until all writers close it. Returns None if there is nothing to mask."""

    def outlast_the_job() -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)

    if not own_masker():
        return None
    argv = [sys.executable, "-m", __name__]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, start_new_session=True, preexec_fn=outlast_the_job)


def mask_own_output() -> None:
    """Masks all later output of this process and its children."""
    if not (masking := start_filter(1)) or not masking.stdin:
        return
    original = os.dup(1)
    for descriptor in (1, 2):
        os.dup2(masking.stdin.fileno(), descriptor)
    masking.stdin.close()

    @atexit.register
    def drain() -> None:
        sys.stdout.flush()
        for descriptor in (1, 2):
            os.dup2(original, descriptor)
        with contextlib.suppress(subprocess.TimeoutExpired):
            masking.wait(DRAIN_S)


def _copy() -> None:
    masker, rest = own_masker(), b""
    while block := os.read(0, _OVERLAP):
        rest += block
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        if len(rest) - end > _LONGEST_LINE:
            rest, end = masker.data(rest), len(rest) - _OVERLAP
        _write(masker.data(rest[:end]))
        rest = rest[end:]
    _write(masker.data(rest))


def _write(data: bytes) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the program with a broken pipe
        while data:
            data = data[os.write(1, data) :]


if __name__ == "__main__":
    _copy()
