"""Defines what the readers of data files share: a row that knows its place, and a file's text."""

from __future__ import annotations

import codecs
import importlib
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.fit.data_files import COMPRESSIONS
from rollcall.spec import UserError
from rollcall.spec.text import encoding_of

CHUNK_BYTES = 2**20
DEEPEST_VALUE = 64  # lists and objects inside each other


class Row(NamedTuple):
    place: str  # "file:line", or "file, row N"
    values: dict[str, Any]
    is_text: bool = False  # from a CSV file, whose cells have no types
    decimal_comma: bool = False  # its file has semicolons, as spreadsheets write where `3,5` is a number


class WrittenFloat(float):
    """A float that remembers its digits keeps `1.10` distinct from the text `1.1`."""

    written: str

    def __new__(cls, written: str) -> WrittenFloat:
        number = super().__new__(cls, written)
        number.written = written
        return number


def column_name(name: object) -> str:
    """Normalises a column's name by case and spaces, and drops the byte-order marks that joined files contain."""
    return str(name).strip().removeprefix("\ufeff").strip('" ').casefold()


def label(value: object) -> str:
    """Normalises a split's or a subset's name, so that no row is passed over for how its cell was typed."""
    return column_name(unicodedata.normalize("NFKC", str(value))).removesuffix(".")


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: lists and objects are nested over {DEEPEST_VALUE} deep. Flatten them.")


def read_text(path: Path) -> str:
    return "".join(text_chunks(path))


def text_lines(path: Path) -> Iterator[str]:
    rest = ""
    for chunk in text_chunks(path):
        *lines, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in lines)
    if rest:
        yield rest


def text_chunks(path: Path) -> Iterator[str]:
    """Yields a file's text piece by piece, unpacked, and with every kind of line end as a line feed."""
    with _opened(path) as file:
        raw, line = _read(file, path), 1
        encoding = encoding_of(raw)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        while True:
            try:
                text = decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                place = line + error.object.count(b"\n", 0, error.start)
                raise UserError(f"{path}:{place}: this is not UTF-8 text. Save the file as UTF-8.") from error
            if "\0" in text:
                place, fix = line + text.count("\n", 0, text.index("\0")), "Remove it, or save the file as UTF-8."
                raise UserError(f"{path}:{place}: this is not UTF-8 text, or it holds a NUL character. {fix}")
            if text:
                yield text
            if not raw:
                return
            raw, line = _read(file, path), line + text.count("\n")


def _opened(path: Path) -> Any:
    if path.suffix.lower() == ".zst":
        import pyarrow

        return pyarrow.input_stream(str(path), compression="zstd")
    module = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}.get(path.suffix.lower())
    return importlib.import_module(module).open(path) if module else path.open("rb")


def _read(file: Any, path: Path) -> bytes:
    try:
        return file.read(CHUNK_BYTES)
    except Exception as error:  # each unpacker has errors of its own
        if path.suffix.lower() not in COMPRESSIONS:
            raise
        raise UserError(f"{path}: this is not a whole {path.suffix} file ({error}). Copy or pack it again.") from error
