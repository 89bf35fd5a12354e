"""Reads rows from JSONL, JSON, CSV, TSV and Parquet files as people save them. Each row knows its place."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.spec import UserError
from rollcall.spec.text import encoding_of

_DELIMITERS = ",\t;|"


class Row(NamedTuple):
    place: str  # "file:line", or "file, row N"
    values: dict[str, Any]


def column_name(name: object) -> str:
    """Columns match whatever their case and the spaces around them."""
    return str(name).strip().casefold()


def read_rows(path: Path, wanted_column: str) -> Iterator[Row]:
    """`wanted_column` tells a CSV file's header from title lines above it, and shows its delimiter."""
    try:
        yield from READERS[path.suffix.lower()](path, wanted_column)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error}).") from error


def _text(path: Path) -> str:
    raw = path.read_bytes()
    encoding = encoding_of(raw)
    try:
        text = raw.decode(encoding)
        if "\0" in text:
            raise UnicodeDecodeError(encoding, raw, raw.index(b"\0"), 0, "NUL")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _object(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f'{place}: a row must be an object such as {{"prompt": ..., "answer": ...}}.')
    return Row(place, value)


def _json_rows(path: Path, _: str) -> Iterator[Row]:
    """One object after another, or one array of them: people give either form either suffix."""
    text = _text(path)
    decoder = json.JSONDecoder()
    position, line = 0, 1
    while True:
        start = json.decoder.WHITESPACE.match(text, position).end()  # type: ignore[attr-defined]
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that lacks its closing brace is noticed only on the next line.
            at = line if text[start] == "{" and error.lineno == line + 1 and error.colno == 1 else error.lineno
            raise UserError(f"{path}:{at}: this is not JSON ({error.msg}). Write one object a line.") from error
        if isinstance(value, list):
            yield from (_object(f"{path}, row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield _object(f"{path}:{line}", value)
        line += text.count("\n", start, position)


def _csv_rows(path: Path, wanted_column: str) -> Iterator[Row]:
    lines = io.StringIO(_text(path)).readlines()
    if not lines:
        return
    csv.field_size_limit(2**31 - 1)
    skipped, delimiter = _find_header(lines, wanted_column)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        header = next(reader)
        names = [column_name(name) for name in header if name.strip()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"{path}:{line}: two columns are named `{twice}`. Rename one.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}:{line}: {len(cells)} cells under {len(header)} columns. "
                    f"Put double quotes around text that holds {delimiter!r}."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield Row(f"{path}:{line}", dict(zip(header, (cell.strip() for cell in cells), strict=False)))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{line}: broken quoting ({error}). Close the quote, and double any inside.") from error


def _find_header(lines: list[str], wanted_column: str) -> tuple[int, str]:
    for number, line in enumerate(lines[:20]):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if column_name(wanted_column) in map(column_name, cells):
                return number, delimiter
    return 0, max(_DELIMITERS, key=lines[0].count)


def _parquet_rows(path: Path, _: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: this is not a whole Parquet file ({error}). Copy or export it again.") from error
    yield from (Row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


READERS: dict[str, Callable[[Path, str], Iterator[Row]]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}
