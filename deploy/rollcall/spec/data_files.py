"""Tells a data file from a Hub data set, alike on the login node and in the job."""

_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_UNREAD_SUFFIXES = (".txt", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".arrow", ".yaml")


def names_a_file(path: str) -> bool:
    """By its spelling alone. A path that exists is no Hub name either."""
    return path.startswith(("/", ".", "~")) or path.lower().endswith(_TABLE_SUFFIXES + _UNREAD_SUFFIXES)
