"""Reads a run's JSONL files. A report may read a million lines, so only the fields that are asked for are parsed."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollcall.spec import UserError

Column = np.ma.MaskedArray  # masked where a line lacks the metric; a NaN that was written stays a NaN
NEWEST_VERSION = 1
_MEND = "Restore the file, or run the job again."


def read_columns(path: Path, names: tuple[str, ...]) -> dict[str, Column]:
    """A file that does not exist yet reads as empty."""
    names = tuple(dict.fromkeys(("step", "version", *names)))
    content = _complete_lines(path)
    try:
        rows = list(map(msgspec.structs.astuple, _decoder(names).decode_lines(content)))
        values = np.array(rows, dtype=float).reshape(-1, len(names))
        missing = np.isnan(values)
    except msgspec.DecodeError:  # NaN, which strict JSON lacks, or a damaged line
        cells = [[_number(row, name, path, line) for name in names] for line, row in read_rows(path)]
        values = np.array(cells, dtype=float).reshape(-1, len(names))
        missing = np.array([[cell is None for cell in row] for row in cells], dtype=bool).reshape(values.shape)
    if (unnumbered := np.flatnonzero(~np.isfinite(values[:, 0]))).size:
        raise UserError(f"{path}:{unnumbered[0] + 1}: the line has no `step`. {_MEND}")
    if (newer := np.flatnonzero(values[:, 1] > NEWEST_VERSION)).size:
        raise UserError(f"{path}:{newer[0] + 1}: its format is newer than this Rollcall. Upgrade it.")
    return {name: np.ma.MaskedArray(values[:, index], missing[:, index]) for index, name in enumerate(names)}


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line's number."""
    for number, line in enumerate(_complete_lines(path).split(b"\n"), 1):
        if line.strip():
            yield number, _object(line, f"{path}:{number}", NEWEST_VERSION)


def read_object(path: Path, newest: int = NEWEST_VERSION) -> dict[str, Any] | None:
    try:
        return _object(path.read_bytes(), str(path), newest)
    except FileNotFoundError:
        return None


def _object(content: bytes, place: str, newest: int) -> dict[str, Any]:
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: this is not JSON ({error}). {_MEND}") from error
    if not isinstance(fields, dict) or not isinstance(fields.get("version", 0), int):
        raise UserError(f"{place}: this is no record of Rollcall's. {_MEND}")
    if fields.get("version", 0) > newest:
        raise UserError(f"{place}: format version {fields['version']} is newer than this Rollcall. Upgrade it.")
    return fields


def _complete_lines(path: Path) -> bytes:
    """A line that is still being written is left out."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return b""
    return content if content.endswith(b"\n") else content[: content.rfind(b"\n") + 1]


def _number(row: dict[str, Any], name: str, path: Path, line: int) -> float | None:
    value = row.get(name)
    if value is None or isinstance(value, float) or (type(value) is int and abs(value) < 1e300):
        return value
    raise UserError(f"{path}:{line}: `{name}` is {str(value)[:40]!r}, not a number. {_MEND}")


@functools.cache
def _decoder(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    fields = {f"field_{index}": name for index, name in enumerate(names)}
    row = msgspec.defstruct("Row", [(field, float, np.nan) for field in fields], rename=fields, gc=False)
    return msgspec.json.Decoder(row)
