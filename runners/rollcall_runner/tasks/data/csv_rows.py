"""Reads rows of CSV and TSV files, as spreadsheets, pandas and people write them."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rollcall.spec import UserError
from rollcall_runner.tasks.data.rows import Row, column_name, read_text

_DELIMITERS = ",\t;|"
_Record = tuple[int, list[str]]  # its first line, and its cells


def csv_rows(path: Path, wanted_column: str) -> Iterator[Row]:
    lines = io.StringIO(read_text(path).replace("\n\ufeff", "\n")).readlines()
    csv.field_size_limit(2**31 - 1)
    skipped, delimiter = _find_header(lines, wanted_column)
    records = _tab_records(path, lines, skipped) if delimiter == "\t" else _records(path, lines, skipped, delimiter)
    if not records:
        return
    header = _header(path, *records[0])
    # Some programs end each row with a delimiter. One row that is wider than the others has a stray one instead.
    widths = Counter(len(cells) for _, cells in records[1:])
    widest = max([len(header), *(width for width, rows in widths.items() if 2 * rows > widths.total())])
    for line, cells in records[1:]:
        if _names(cells) == _names(header):  # the header of a file that was joined on
            header = _header(path, line, cells)
        elif len(cells) > widest or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{path}:{line}: {len(cells)} cells under {len(header)} columns. "
                f"Put double quotes around text that holds {delimiter!r}, and give each column a name."
            )
        else:
            yield Row(f"{path}:{line}", dict(zip(header, cells, strict=False)), True, delimiter == ";")


def _find_header(lines: list[str], wanted_column: str) -> tuple[int, str]:
    for number, line in enumerate(lines[:20]):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if column_name(wanted_column) in names and len(names) > 1:
                return number, delimiter
    return 0, max(_DELIMITERS, key="".join(lines[:1]).count)


def _names(cells: list[str]) -> list[str]:
    return sorted(column_name(cell) for cell in cells if cell.strip())


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    if twice := [name for name, count in Counter(_names(cells)).items() if count > 1]:
        raise UserError(f"{path}:{line}: two columns are named `{twice[0]}`. Rename one.")
    return cells[: max(place for place, cell in enumerate(cells, 1) if cell.strip())]


def _records(path: Path, lines: list[str], skipped: int, delimiter: str) -> list[_Record]:
    """Splits lines into cells. Spaces belong to their cell, unless the file has one after each delimiter."""
    body = [line for line in lines[skipped : skipped + 2] if delimiter in line]
    is_padded = any(line.count(delimiter) == line.count(f"{delimiter} ") for line in body)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    records, line = [], skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((line, [cell.rstrip(" ") for cell in cells] if is_padded else cells))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{line}: broken quoting ({error}). Close the quote, and double any inside.") from error
    return records


def _tab_records(path: Path, lines: list[str], skipped: int) -> list[_Record]:
    """Splits TSV lines into cells, quoted as a spreadsheet writes them or bare as a script does."""
    unquoted = [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines, 1) if n > skipped and line.strip()]
    if len({len(cells) for _, cells in unquoted}) > 1:
        return _records(path, lines, skipped, "\t")
    try:
        quoted = _records(path, lines, skipped, "\t")
    except UserError:
        return unquoted
    if swallowing := next((line for line, cells in quoted if any("\t" in cell for cell in cells)), None):
        raise UserError(
            f"{path}:{swallowing}: a double quote opens here and closes on a later line, so these lines may be one row "
            "or several. Put each cell that holds a quote in quotes, and double those inside; or use JSONL."
        )
    return quoted
