"""Defines what the job and its reward workers say to each other."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.spec import JobSpec, RunFolder

SHOW_STACK = signal.SIGVTALRM  # a worker prints its stack, and ends; many a reward takes SIGALRM for itself


class Start(NamedTuple):
    project: Path
    reads: tuple[JobSpec, RunFolder, int] | None  # the arguments of `note_reads`


class Call(NamedTuple):
    positional: tuple[Any, ...]
    named: dict[str, Any]
    batch: int = 0  # the scores that it must return as a list; 0 for a single one
    may_abstain: bool = False  # whether None and NaN say that the reward does not apply, as in TRL
    hooks: tuple[str, ...] = ()  # those of TRL's logging functions that it takes


class Request(NamedTuple):
    number: int
    name: str
    call: Call | None  # None to import and describe the function
    cancel_after: float = 0  # seconds; such a call runs concurrently with others


class Answer(NamedTuple):
    value: Any = None  # a description, or a [score, parts] or None for each sample
    fault: str = ""  # what the reward did, as in "raised ValueError"
    fix: str = "Make it return a number for any text."
    place: str = ""  # "file:line: "
    traceback: str = ""
    is_late: bool = False
