"""Reads rows from a data file of any kind that Rollcall takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from rollcall.fit.data_files import table_suffix
from rollcall.spec import UserError
from rollcall_runner.tasks.data.arrow_rows import arrow_file_rows, parquet_rows
from rollcall_runner.tasks.data.csv_rows import csv_rows
from rollcall_runner.tasks.data.json_rows import json_rows
from rollcall_runner.tasks.data.rows import Row

READERS: dict[str, Callable[[Path, str], Iterator[Row]]] = {
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".json": json_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".parquet": parquet_rows,
    ".arrow": arrow_file_rows,
}


def read_rows(path: Path, wanted_column: str) -> Iterator[Row]:
    """Yields a file's rows. `wanted_column` tells a CSV header from title lines, and a JSON row from a table."""
    try:
        yield from READERS[str(table_suffix(path))](path, wanted_column)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error}).") from error
