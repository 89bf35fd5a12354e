"""Runs a program to its end, and leaves nothing of it behind."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rollcall_runner.runtime.child_process import ChildProcess
from rollcall_runner.runtime.errors import ChildDied


def run_program(name: str, argv: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
    program = ChildProcess(name, argv, environment, log)
    try:
        if program.wait():
            program.check()
    finally:
        program.stop()


def run_beside(
    name: str, argv: Sequence[str], environment: Mapping[str, str], log: Path, is_over: Callable[[], bool]
) -> None:
    """Runs a program that serves another node's. If it ends well, what it left in the background serves on."""
    program = ChildProcess(name, argv, environment, log)
    try:
        while not is_over():
            try:
                program.check()
            except ChildDied:
                if program.wait():
                    raise
            time.sleep(0.5)
    finally:
        program.stop()
