"""Lays out the tables of `sweeps`, `usage` and `clean`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from rollcall.wording import one_line


def aligned(headings: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> str:
    """Leaves out the columns that are empty. `right` has the headings of those that hold numbers."""
    columns = [[*map(one_line, each)] for each in zip(headings, *rows, strict=True) if any(each[1:])]
    layout = "  ".join(f"{{:{'>' if each[0] in right else '<'}{max(map(len, each))}}}" for each in columns)
    return "\n".join(layout.format(*row).rstrip() for row in zip(*columns, strict=True))
