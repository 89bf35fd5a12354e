"""Reads metrics.jsonl as columns. A report may read a million lines, so only the wanted fields are parsed."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollcall.evidence.objects import FIX_DAMAGE, NEWEST_VERSION, complete_lines, read_rows
from rollcall.spec import UserError
from rollcall.spec.shapes import newer_format

Column = np.ma.MaskedArray  # masked where a line lacks the metric; a NaN that was written stays a NaN


def read_columns(path: Path, names: tuple[str, ...]) -> dict[str, Column]:
    """Reads these metrics as masked arrays. A file that does not exist yet reads as empty."""
    names = tuple(dict.fromkeys(("step", "version", *names)))
    content = complete_lines(path)
    try:
        rows = list(map(msgspec.structs.astuple, _decoder(names).decode_lines(content)))
        values = np.array(rows, dtype=float).reshape(-1, len(names))
        missing = np.isnan(values)
    except msgspec.DecodeError:  # NaN, which strict JSON lacks, or a damaged line
        cells = [[_number(row, name, path, line) for name in names] for line, row in read_rows(path)]
        values = np.array(cells, dtype=float).reshape(-1, len(names))
        missing = np.array([[cell is None for cell in row] for row in cells], dtype=bool).reshape(values.shape)
    if (unnumbered := np.flatnonzero(~np.isfinite(values[:, 0]))).size:
        raise UserError(f"{path}:{unnumbered[0] + 1}: the line has no `step`. {FIX_DAMAGE}")
    if (newer := np.flatnonzero(values[:, 1] > NEWEST_VERSION)).size:
        raise UserError(newer_format(f"{path}:{newer[0] + 1}"))
    return {name: np.ma.MaskedArray(values[:, index], missing[:, index]) for index, name in enumerate(names)}


def _number(row: dict[str, Any], name: str, path: Path, line: int) -> float | None:
    value = row.get(name)
    if value is None or isinstance(value, float) or (type(value) is int and abs(value) < 1e300):
        return value
    raise UserError(f"{path}:{line}: `{name}` is {str(value)[:40]!r}, not a number. {FIX_DAMAGE}")


@functools.cache
def _decoder(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    fields = {f"field_{index}": name for index, name in enumerate(names)}
    row = msgspec.defstruct("Row", [(field, float, np.nan) for field in fields], rename=fields, gc=False)
    return msgspec.json.Decoder(row)
