"""Reads rows from Arrow tables, which hold Parquet files and Hub data sets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall_runner.tasks.data.rows import Row

BATCH_ROWS = 4096


def parquet_rows(path: Path, _: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        yield from arrow_rows(str(path), pyarrow.parquet.ParquetFile(path).iter_batches(BATCH_ROWS))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: this is not a whole Parquet file ({error}). Copy or export it again.") from error


def arrow_rows(source: str, batches: Iterable[Any]) -> Iterator[Row]:
    rows = (row for batch in batches for row in _with_meant_floats(batch).to_pylist())
    return (Row(f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _with_meant_floats(batch: Any) -> Any:
    """Widens floats by their shortest digits, so that a float32 1234.56 does not become 1234.56005859375."""
    import pyarrow

    def replaced(field: Any, new: Any) -> Any:
        kind = field.type
        if pyarrow.types.is_struct(kind):
            return field.with_type(pyarrow.struct([replaced(part, new) for part in kind]))
        if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
            item = replaced(kind.value_field, new)
            return field if item == kind.value_field else field.with_type(pyarrow.large_list(item))
        return field.with_type(new) if pyarrow.types.is_float32(kind) else field

    as_text, as_double = (
        pyarrow.schema([replaced(field, new) for field in batch.schema])
        for new in (pyarrow.string(), pyarrow.float64())
    )
    return batch if as_text == as_double else batch.cast(as_text).cast(as_double)
