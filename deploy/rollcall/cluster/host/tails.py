"""Reads the ends of files that are still growing."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def tail(path: Path | str, size: int = 65536, start: int = 0) -> str:
    """Returns at most the last `size` bytes of a file, and none before the offset `start`."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(max(start, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def last_metrics(path: Path | str) -> dict[str, Any]:
    lines = tail(path, 16384).split("\n")
    return parse_metrics(lines[-2]) if len(lines) > 1 else {}


def parse_metrics(line: str) -> dict[str, Any]:
    """Returns the numbers in a line of metrics.jsonl, or none if a crash or a full disk has cut the line."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
        return {}
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


class LineReader:
    """Gives each complete line of a file once. A file that is replaced or cut back is read from its start again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last_line = b""

    def new_lines(self, to_the_end: bool = False) -> list[str]:
        """Returns the lines added since the last call. `to_the_end` includes a last line that has no line break."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._offset, self._last_line = file.seek(0), b""
                *lines, unfinished = file.read().split(b"\n")
        except OSError:
            return []
        if lines:
            self._offset += sum(len(line) + 1 for line in lines)
            self._last_line = lines[-1] + b"\n"
        lines += [unfinished] if to_the_end and unfinished else []
        return [line.decode(errors="replace") for line in lines]
