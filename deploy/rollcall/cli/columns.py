"""Lays out the tables of `status`, `sweeps`, `usage` and `clean`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from rollcall.wording import one_line


def aligned(headings: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> str:
    """Lays out a table, with each cell made one printable line. `right` has the headings of the columns of numbers."""
    return "\n".join(padded(headings, ([*map(one_line, row)] for row in rows), right))


def padded(headings: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> list[str]:
    """Returns a table's lines, with its cells as they are given and without the columns that are empty."""
    columns = [each for each in zip(headings, *rows, strict=True) if any(each[1:])]
    layout = "  ".join(f"{{:{'>' if each[0] in right else '<'}{max(map(len, each))}}}" for each in columns)
    return [layout.format(*row).rstrip() for row in zip(*columns, strict=True)]
