"""Names the signal that has killed a process, for the supervisor and the runner alike."""

from __future__ import annotations

import signal

_NAMES = {each.value: each.name for each in signal.Signals}


def signal_name(number: int) -> str:
    """Returns a name such as SIGKILL. Most real-time signals have only a number."""
    return _NAMES.get(number, f"signal {number}")
