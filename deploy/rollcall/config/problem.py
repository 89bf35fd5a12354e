"""Defines a problem, which is a fault in a file with its exact place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

Severity = Literal["blocking", "warning", "info"]
BLOCKING: Final[Severity] = "blocking"
WARNING: Final[Severity] = "warning"
INFO: Final[Severity] = "info"


@dataclass(frozen=True)
class Place:
    file: str  # relative to the project root
    line: int = 1
    column: int = 1
    end_column: int | None = None  # just past the text, where that ends on the same line

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Problem:
    place: Place
    message: str
    fix: str
    replacement: str | None = None  # text to put between the place's columns
    severity: Severity | None = None  # where it differs from that of the rule


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [f"`{name}`" for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
