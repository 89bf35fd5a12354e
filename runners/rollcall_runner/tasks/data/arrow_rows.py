"""Reads rows from Arrow tables, which hold Parquet files, `save_to_disk` folders and Hub data sets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall_runner.tasks.data.rows import CHUNK_BYTES, Row

BATCH_ROWS = 1024
_BEYOND_PYTHON = (
    OverflowError,
    KeyError,
    ValueError,
)  # a date after 9999, an unknown time zone, a key that comes twice


def parquet_rows(path: Path, _: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer's size, each column of a row group is read whole.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=CHUNK_BYTES, pre_buffer=False)
        yield from arrow_rows(str(path), file.iter_batches(BATCH_ROWS, use_threads=False))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path}: this is not a whole Parquet file ({error}). Copy or export it again.") from error


def arrow_file_rows(path: Path, _: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.ipc

    try:
        with pyarrow.OSFile(str(path)) as file:
            has_index = file.read(6) == b"ARROW1"
            file.seek(0)
            reader = (pyarrow.ipc.open_file if has_index else pyarrow.ipc.open_stream)(file)
            batches = map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader
            batches = map(_validated, batches)
            parts = (each.slice(start, BATCH_ROWS) for each in batches for start in range(0, len(each), BATCH_ROWS))
            yield from arrow_rows(str(path), parts)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path}: this is not a whole Arrow file ({error}). Copy or save it again.") from error


def arrow_rows(source: str, batches: Iterable[Any]) -> Iterator[Row]:
    done = 0
    for batch in map(_with_meant_floats, batches):
        try:
            rows = batch.to_pylist()
        except _BEYOND_PYTHON:
            _name_the_cell(source, batch, done)
            raise
        yield from (Row(f"{source}, row {number}", row) for number, row in enumerate(rows, done + 1))
        done += len(rows)


def _name_the_cell(source: str, batch: Any, rows_before: int) -> None:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for number, cell in enumerate(column, rows_before + 1):
            try:
                cell.as_py()
            except _BEYOND_PYTHON as error:
                cause = f"`{name}` has a {column.type} that Python cannot hold ({error})."
                raise UserError(f"{source}, row {number}: {cause} Drop the column, or store it as text.") from error


def _validated(batch: Any) -> Any:
    """Validates a batch, since an Arrow file is memory-mapped and a damaged offset would crash the process."""
    batch.validate(full=True)
    return batch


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
