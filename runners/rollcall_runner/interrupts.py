"""The two signals that the launcher sends: SIGUSR2 asks for a checkpoint and a stop, SIGTERM for a stop now."""

from __future__ import annotations

import signal
import sys
from types import FrameType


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
