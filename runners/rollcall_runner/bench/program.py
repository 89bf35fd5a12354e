"""Runs a program to its end, and leaves nothing of it behind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from rollcall_runner.rollout.child_process import ChildProcess


def run_program(name: str, argv: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
    program = ChildProcess(name, argv, environment, log)
    try:
        if program.wait():
            program.check()
    finally:
        program.stop()
