"""Reads rows of JSON under any suffix: one object after another, an array of them, or a table from pandas."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall.spec.shapes import has_shape
from rollcall_runner.tasks.data.rows import CHUNK_BYTES, Row, WrittenFloat, column_name, text_chunks, too_deep

_LONGEST_NUMBER = 1000  # digits
_LONGEST_WORD = 16  # characters of `-Infinity` or an escape, either of which a chunk may end in
_NO_GAP = re.compile(r"[^\s\ufeff]")


class _Unreadable(Exception):
    """A value cannot be read. The message gives the cause and its fix, but not yet the place."""


def json_rows(path: Path, wanted_column: str) -> Iterator[Row]:
    text, is_first = _Text(path), True
    while opening := text.peek():
        line = text.line
        value = text.items() if opening == "[" else text.value()
        if is_first and isinstance(value, dict) and not text.peek():
            value = _as_table(value, wanted_column, path)
        if isinstance(value, list | Iterator):
            yield from (_row(f"{path}, row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield _row(f"{path}:{line}", value)
        is_first = False


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f'{place}: a row must be an object such as {{"prompt": ..., "answer": ...}}.')
    return Row(place, value)


class _Text:
    """Reads one JSON value after another, and holds little more of the file than the value at hand."""

    def __init__(self, path: Path) -> None:
        self._path, self._chunks = path, text_chunks(path)
        self._decoder = json.JSONDecoder(parse_float=WrittenFloat, parse_int=_integer, object_pairs_hook=_object)
        self._text, self._position, self.line = "", 0, 1

    def peek(self) -> str:
        """Skips spaces and returns the next character, or nothing at the end."""
        while not (found := _NO_GAP.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_on():
                return ""
        self._move_to(found.start())
        return found[0]

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if not (may_be_cut and self._read_on()):
                    raise self._no_json(error.msg, error.pos) from error
            except _Unreadable as error:
                raise UserError(f"{self._path}:{self.line}: {error}") from error
            except RecursionError as error:
                raise too_deep(f"{self._path}:{self.line}") from error
            else:
                self._move_to(end)
                return value

    def items(self) -> Iterator[Any]:
        """Yields the items of the array that opens here."""
        self._position += 1
        goes_on = self.peek() != "]"
        while goes_on:
            self.peek()
            yield self.value()
            if self.peek() not in (",", "]"):
                raise self._no_json("Expecting ',' delimiter", self._position)
            goes_on = self.peek() == ","
            self._position += goes_on
        self._position += 1

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_on(self) -> bool:
        """Doubles what is held, so that a long value is not parsed anew for each chunk of it."""
        rest = self._text[self._position :]
        if more := "".join(itertools.islice(self._chunks, 1 + len(rest) // CHUNK_BYTES)):
            self._text, self._position = rest + more, 0
        return bool(more)

    def _no_json(self, cause: str, position: int) -> UserError:
        read = self._text[self._position : position]
        # A row that lacks its closing brace is noticed only on the next line.
        is_unclosed = read.startswith("{") and read.count("\n") == 1 and read.endswith("\n")
        line = self.line + (0 if is_unclosed else read.count("\n"))
        return UserError(f"{self._path}:{line}: this is not JSON ({cause}). {self._fix(cause, position)}")

    def _fix(self, cause: str, position: int) -> str:
        if "escape" in cause:
            return "Double each backslash that is meant as one."
        if self._text.startswith("```", position):
            return "Remove both Markdown fences."
        if self._text.startswith(("#", "//", "/*"), position):
            return "Remove the comment, since JSON has none."
        is_after_comma = self._text.startswith(("]", "}"), position) and self._text[:position].rstrip().endswith(",")
        if is_after_comma or "trailing comma" in cause:  # as Python words it since 3.13
            return "Remove the comma before the closing bracket."
        return "Write one object a line."


def _integer(digits: str) -> int:
    if len(digits) > _LONGEST_NUMBER:
        raise _Unreadable(f"a number has over {_LONGEST_NUMBER:,} digits. Put it in quotes.")
    return int(digits)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value and value == value:
            raise _Unreadable(f"an object has two values for `{key}`. Remove or rename one.")
    return found


def _as_table(whole: dict[str, Any], wanted_column: str, path: Path) -> dict[str, Any] | list[Any]:
    """Returns the rows of a file that is one object, or that object where it is a row itself."""
    wanted = {column_name(name) for name in (wanted_column, wanted_column.partition(".")[0])}

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and bool(wanted & set(map(column_name, value)))

    if is_row(whole):
        return _by_columns(whole) or whole
    if has_shape(whole, {"columns": list, "data": [list]}) and whole["data"]:
        return [dict(zip(map(str, whole["columns"]), cells, strict=False)) for cells in whole["data"]]
    if whole and all(map(is_row, whole.values())):
        return list(whole.values())
    lists = [key for key, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables := [key for key in lists if is_row(whole[key][0])]) > 1:
        raise UserError(f"{path}: it holds several tables, {', '.join(map(repr, tables))}. Give each its own file.")
    return whole[tables[0]] if tables else whole


def _by_columns(whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Turns columns into rows. pandas writes each column as an object by row number, and `datasets` as a list."""
    columns = [dict(enumerate(cells)) if isinstance(cells, list) else cells for cells in whole.values()]
    if not all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
        return None
    has_message = any(isinstance(cell, dict) and {"role", "from"} & set(cell) for c in columns for cell in c.values())
    if has_message or not all(str(label).isdigit() for label in columns[0]):
        return None
    return [{name: cells[label] for name, cells in zip(whole, columns, strict=True)} for label in columns[0]]
