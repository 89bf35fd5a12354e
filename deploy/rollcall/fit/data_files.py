"""Tells a data file from a Hub data set, alike on the login node and in the job."""

from __future__ import annotations

from pathlib import Path

from rollcall.spec.typos import nearest

_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_UNREAD_SUFFIXES = (".txt", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".arrow", ".yaml")


def names_a_file(path: str) -> bool:
    """This goes by spelling alone. A path that exists is no Hub name either."""
    return path.startswith(("/", ".", "~")) or path.lower().endswith(_TABLE_SUFFIXES + _UNREAD_SUFFIXES)


def meant_file(absent: Path) -> str | None:
    """Finds the file beside `absent` that it is a typo for. What may be a Hub name can only lack a suffix."""
    try:
        beside = sorted(path.name for path in absent.parent.iterdir() if path.suffix.lower() in _TABLE_SUFFIXES)
    except (OSError, ValueError):
        return None
    if names_a_file(absent.name):
        return nearest(absent.name, beside)
    return next((name for name in beside if Path(name).stem == absent.name), None)
