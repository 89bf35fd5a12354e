"""Reads the ends of files that are still growing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcall.spec.shapes import COUNT, has_shape, parse_stored

_BLOCK_BYTES = 2**20
_COMPARED_BYTES = 4096  # before the reader's place, to tell that the file is still the same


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


def progress(path: Path | str) -> tuple[int, float | None]:
    """Returns the steps that a metrics.jsonl has, and the last one's mean reward."""
    row = last_metrics(path)
    return row.get("step", -1) + 1, row.get("rollout/reward_mean")


def steps_done(path: Path | str) -> int:
    return progress(path)[0]


def parse_metrics(line: str) -> dict[str, Any]:
    """Returns the numbers in a line of metrics.jsonl, or none if a crash or a full disk has cut the line."""
    try:
        row = parse_stored(line)
    except ValueError:
        return {}
    if not has_shape(row, {"step": COUNT}):
        return {}
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


class LineReader:
    """Gives each complete line of a file once. A file that is replaced or cut back is read from its start again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last_read = b""

    def new_lines(self, to_the_end: bool = False) -> list[str]:
        """Returns the lines added since the last call. `to_the_end` includes a last line that has no line break."""
        return [line for block in self.new_blocks(to_the_end) for line in block.split("\n")]

    def new_blocks(self, to_the_end: bool = False) -> Iterator[str]:
        """Yields the same lines in blocks, without each one's last line break. A line of over a block is broken up."""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_read))
            if file.read(len(self._last_read)) != self._last_read:
                self._offset, self._last_read = file.seek(0), b""
            while block := file.read(_BLOCK_BYTES):
                is_last = len(block) < _BLOCK_BYTES
                # A break at a space cuts neither a character nor a secret in two.
                end = block.rfind(b"\n") + 1 or (0 if is_last else max(map(block.rfind, b"\r ")) + 1 or len(block))
                self._offset = file.seek(self._offset + end)
                self._last_read = (self._last_read + block[:end])[-_COMPARED_BYTES:]
                if shown := block if is_last and to_the_end else block[:end]:
                    yield shown.removesuffix(b"\n").decode(errors="replace")
                if is_last:
                    return

    def skip_to_last(self, lines: int) -> None:
        """Skips all but so many lines, without reading the rest of the file."""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            start = size = file.seek(0, os.SEEK_END)
            while start and lines:
                end, start = start, file.seek(max(0, start - _BLOCK_BYTES))
                block = file.read(end - start - (end == size))  # the last line counts with or without its break
                if (found := block.count(b"\n")) >= lines:
                    start += len(block.rsplit(b"\n", lines)[0]) + 1
                    break
                lines -= found
            self._offset, known = start, file.seek(max(0, start - _COMPARED_BYTES))
            self._last_read = file.read(start - known)
