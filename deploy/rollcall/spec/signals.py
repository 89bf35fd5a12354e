"""Holds what the commands, the supervisor and the runner all need of signals."""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType

_NAMES = {each.value: each.name for each in signal.Signals}


def signal_name(number: int) -> str:
    """Returns a name such as SIGKILL. Most real-time signals have only a number."""
    return _NAMES.get(number, f"signal {number}")


def keep_interrupts() -> None:
    """Raises a signal's exception again where Python would drop it: in a finaliser, such as ends every import."""
    report = sys.unraisablehook

    def hook(dropped: sys.UnraisableHookArgs) -> None:
        error, main = dropped.exc_value, threading.main_thread()
        is_running = main is threading.current_thread() and main.is_alive()  # It has ended before the exit hooks run.
        if not (is_running and isinstance(error, (KeyboardInterrupt, SystemExit))):
            report(dropped)
            return

        def raise_at_next_call(frame: FrameType, event: str, argument: object) -> None:
            if event.endswith("call"):
                raise error

        # A second signal would be handled in this hook, and dropped too. Python removes a profiler that raises.
        sys.setprofile(raise_at_next_call)

    sys.unraisablehook = hook
