"""Looks in a job's data files and first samples for the faults that earlier releases had with them."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import json
import re
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.lookup import data_sources
from rollcall.spec.settings import RlData
from rollcall.spec.text import decode

_SAMPLE_BYTES = 2**18  # a fault of the template or the tokenizer shows in most samples
_TABLE_BYTES = 2**25  # `status` looks at these too
_JSON_SPLIT = re.compile(r'"split"\s*:\s*"([^"]*)"', re.I)


def first_samples(folder: RunFolder) -> list[dict[str, Any]]:
    """Reads the samples of the first step and of the first evaluation."""
    return [row for kind in ("step", "eval") for row in _rows(folder.samples / f"{kind}-000000.jsonl")]


def data_files(spec: JobSpec, folder: RunFolder) -> list[tuple[Path, str]]:
    """Returns the copies that the job read, each with the split that was asked of it."""
    found = []
    for source in data_sources(spec.settings).values():
        copies = (root / source["path"] for root in (Path(spec.project_dir), folder.inputs))
        found += [(file, RlData(source).split) for file in copies if file.is_file()][:1]
    return found


@functools.cache
def splits_in(file: Path) -> set[str]:
    """Returns the values of the file's `split` column."""
    if file.suffix.lower() == ".parquet":
        import pyarrow.parquet

        with contextlib.suppress(OSError, KeyError, pyarrow.ArrowException):
            return set(map(str, pyarrow.parquet.read_table(file, columns=["split"])["split"].unique()))
        return set()
    if "split" not in _text(file, _SAMPLE_BYTES).lower():
        return set()
    if table := _table(file):
        table = table[: -1 if file.stat().st_size > _TABLE_BYTES else None]  # the last row may be cut
        column = next((number for number, name in enumerate(table[0]) if name.strip().lower() == "split"), None)
        return {cell.strip() for row in table[1:] for cell in row[column : column + 1]} if column is not None else set()
    return set(_JSON_SPLIT.findall(_text(file)))


@functools.cache
def is_misread_table(file: Path) -> bool:
    """Says whether a table has indented cells, a quote that swallowed later rows, or a second, reordered header."""
    header, *rows = _table(file) or [[]]
    cells = [cell for row in rows for cell in row]
    return (
        any(cell.startswith(("  ", "\t")) and cell.strip() for cell in cells)
        or (file.suffix.lower() == ".tsv" and any("\t" in cell and "\n" in cell for cell in cells))
        or any(row != header and sorted(row) == sorted(header) for row in rows)
    )


def _table(file: Path) -> list[list[str]]:
    if file.suffix.lower() in (".csv", ".tsv"):
        text = _text(file, _TABLE_BYTES)
        delimiter = max(",\t;|", key=text.partition("\n")[0].count)
        with contextlib.suppress(csv.Error):
            return list(csv.reader(io.StringIO(text), delimiter=delimiter))
    return []


def _text(file: Path, most: int = -1) -> str:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return decode(opened.read(most))
    return ""


@functools.lru_cache(maxsize=2)
def _rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        for line in file.readlines(_SAMPLE_BYTES):
            rows.append(json.loads(line))
    return rows
