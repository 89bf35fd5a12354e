"""Reads rows of CSV and TSV files, as spreadsheets, pandas and people write them."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rollcall.spec import UserError
from rollcall_runner.tasks.data.rows import Row, column_name, text_lines

_DELIMITERS = ",\t;|"
_FENCE = re.compile(r"```+\w*")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_Record = tuple[int, list[str]]  # its first line, and its cells


def csv_rows(path: Path, wanted_column: str) -> Iterator[Row]:
    """Yields a CSV or TSV file's rows.

    It reads the file more than once, since each row's reading depends on the others.
    """
    csv.field_size_limit(2**31 - 1)
    skipped, delimiter = _find_header(list(islice(_lines(path), 20)), wanted_column)
    read = _bare_records if delimiter == "\t" and _is_bare(path, skipped) else _records
    if not (first := next(read(path, skipped, delimiter), None)):
        return
    header = _header(path, *first)
    # Some programs end each row with a delimiter. One row that is wider than the others has a stray one instead.
    widths = Counter(len(cells) for _, cells in _without_total(path, islice(read(path, skipped, delimiter), 1, None)))
    widest = max([len(header), *(width for width, rows in widths.items() if 2 * rows > widths.total())])
    for line, cells in islice(read(path, skipped, delimiter), 1, None):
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
    for number, line in enumerate(lines):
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


def _lines(path: Path) -> Iterator[str]:
    return (line.removeprefix("\ufeff") for line in text_lines(path))


def _is_row(cells: list[str]) -> bool:
    """Says whether a line holds data, unlike a blank one or the Markdown fence of a table copied from a chat."""
    filled = [cell for cell in cells if cell.strip()]
    return len(filled) > 1 or (bool(filled) and not _FENCE.fullmatch(cells[0].strip()))


def _without_total(path: Path, records: Iterator[_Record]) -> Iterator[_Record]:
    """Refuses a last row that alone is labelled as a spreadsheet's sum."""
    totals, line = [], 0
    for line, cells in records:
        if _TOTAL.fullmatch(label := next(cell.strip() for cell in cells if cell.strip())):
            totals.append((line, label))
        yield line, cells
    if [at for at, _ in totals] == [line]:
        fix = "Remove it, or move it up if it is a problem."
        raise UserError(f"{path}:{line}: the last row, `{totals[0][1]}`, looks like a spreadsheet's sum. {fix}")


def _records(path: Path, skipped: int, delimiter: str) -> Iterator[_Record]:
    """Splits lines into cells. Spaces belong to their cell, unless the file has one after each delimiter."""
    body = [line for line in islice(_lines(path), skipped, skipped + 2) if delimiter in line]
    is_padded = any(line.count(delimiter) == line.count(f"{delimiter} ") for line in body)
    lines, line = islice(_lines(path), skipped, None), skipped + 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        for cells in reader:
            if _is_row(cells):
                yield line, [cell.rstrip(" ") for cell in cells] if is_padded else cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{line}: broken quoting ({error}). Close the quote, and double any inside.") from error


def _bare_records(path: Path, skipped: int, delimiter: str) -> Iterator[_Record]:
    records = ((number, line.rstrip("\n").split(delimiter)) for number, line in enumerate(_lines(path), 1))
    return ((number, cells) for number, cells in records if number > skipped and _is_row(cells))


def _is_bare(path: Path, skipped: int) -> bool:
    """Says whether a TSV file's cells are bare, as a script writes them, and not quoted as a spreadsheet does."""
    if len({len(cells) for _, cells in _bare_records(path, skipped, "\t")}) > 1:
        return False
    try:
        swallowing = min((n for n, cells in _records(path, skipped, "\t") if "\t" in "".join(cells)), default=None)
    except UserError:
        return True
    if swallowing:
        raise UserError(
            f"{path}:{swallowing}: a double quote opens here and closes on a later line, so these lines may be one row "
            "or several. Put each cell that holds a quote in quotes, and double those inside; or use JSONL."
        )
    return False
