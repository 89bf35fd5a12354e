"""Reads rows of JSON under any suffix: one object after another, an array of them, or a table from pandas."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall_runner.tasks.data.rows import Row, WrittenFloat, column_name, read_text, too_deep

_LONGEST_NUMBER = 1000  # digits
_GAP = re.compile(r"[\s\ufeff]*")


class _Unreadable(Exception):
    """A value cannot be read. The message gives the cause and its fix, but not yet the place."""


def json_rows(path: Path, wanted_column: str) -> Iterator[Row]:
    values = _values(path)
    first_two = list(itertools.islice(values, 2))
    for line, value in itertools.chain(first_two, values):
        if isinstance(value, dict) and len(first_two) == 1:
            value = _as_table(value, wanted_column, path)
        if isinstance(value, list):
            yield from (_row(f"{path}, row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield _row(f"{path}:{line}", value)


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f'{place}: a row must be an object such as {{"prompt": ..., "answer": ...}}.')
    return Row(place, value)


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each value at the top of the file, with its line."""
    text = read_text(path)
    decoder = json.JSONDecoder(parse_float=WrittenFloat, parse_int=_integer, object_pairs_hook=_object)
    position, line = 0, 1
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that lacks its closing brace is noticed only on the next line.
            at = line if text[start] == "{" and error.lineno == line + 1 and error.colno == 1 else error.lineno
            fix = "Double each backslash that is meant as one." if "escape" in error.msg else "Write one object a line."
            raise UserError(f"{path}:{at}: this is not JSON ({error.msg}). {fix}") from error
        except _Unreadable as error:
            raise UserError(f"{path}:{line}: {error}") from error
        except RecursionError as error:
            raise too_deep(f"{path}:{line}") from error
        yield line, value
        line += text.count("\n", start, position)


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
    if isinstance(whole.get("columns"), list) and all(isinstance(cells, list) for cells in whole.get("data") or [0]):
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
