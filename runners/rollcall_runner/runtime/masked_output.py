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


if __name__ == "__main__":
    own_masker().copy(0, 1)
