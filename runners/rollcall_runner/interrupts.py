"""Signals. From the launcher, SIGUSR2 asks for a checkpoint and a stop, and SIGTERM for a stop now."""

from __future__ import annotations

import ctypes
import signal
import sys
from types import FrameType

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class TimeWarning:
    """Remembers SIGUSR2 until the loop is between two steps."""

    def __init__(self) -> None:
        self.received = False
        signal.signal(signal.SIGUSR2, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.received = True


def exit_on_termination() -> None:
    """Leave by an exception, so that each `with` block stops the children that it started."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM:  # nohup means it
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def die_with_parent(by: signal.Signals) -> None:
    """Called in a child, for when the job is killed outright and cannot stop it."""
    _prctl(_PR_SET_PDEATHSIG, by)


def exit_ending(status: int) -> str:
    if status >= 0:
        return f"died (exit status {status})"
    hint = " (most often the host ran out of memory)" if status == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
