"""Holds a YAML file as plain values, with the place of every key and value."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from rollcall.config.problem import Place, Problem

# libyaml's marks of a key's start and of its value's start and end, then the value as written if it is a scalar.
Marks = tuple[Any, Any, Any, str]


@dataclass
class Document:
    path: str
    text: str = ""
    value: Any = None
    problems: list[Problem] = field(default_factory=list)
    readable: bool = True  # False where a fault kept the file from being parsed at all
    # By id() of each dict and list. An alias shares its anchor's object, and so its places: a fault is shown once.
    marks: dict[int, dict[Any, Marks]] = field(default_factory=dict)
    containers: list[Any] = field(default_factory=list)  # keeps those ids from being reused

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def key_place(self, container: Any, key: str | int) -> Place:
        """Finds where a mapping's key, or a list's item, starts."""
        start = self.marks[id(container)][key][0]
        bare = isinstance(key, str) and self.lines[start.line].startswith(key, start.column)
        return Place(self.path, start.line + 1, start.column + 1, start.column + 1 + len(str(key)) if bare else None)

    def value_place(self, container: Any, key: str | int) -> Place:
        """Finds where a scalar stands; for a mapping, a list or no value at all, where its key does."""
        _, start, end, written = self.marks[id(container)][key]
        if not written:
            return self.key_place(container, key)
        column = start.column
        line = self.lines[start.line]
        if line.startswith("&", column) and (gap := line.find(" ", column)) > 0:  # keep the anchor out of a fix
            column = len(line) - len(line[gap:].lstrip())
        return Place(self.path, start.line + 1, column + 1, end.column + 1 if end.line == start.line else None)

    def written(self, container: Any, key: str | int) -> str:
        return self.marks[id(container)][key][3]
