"""Holds a peer before its first step, by a file's lock. Waiting costs no CPU, and ends if the benchmark is killed."""

import fcntl
import os
from pathlib import Path

VARIABLE = "WHOLE_STEP_GATE"


class Gate:
    """Is shut from the start."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "gate"
        self._lock = self.path.open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def is_reached(self) -> bool:
        return self.path.stat().st_size > 0

    def open(self) -> None:
        self._lock.close()


def wait_for_turn() -> None:
    """Runs in the peer."""
    with Path(os.environ[VARIABLE]).open("a") as gate:
        print("reached", file=gate, flush=True)
        fcntl.flock(gate, fcntl.LOCK_EX)
