"""Defines what the readers of data files share: a row that knows its place, and a file's text."""

from __future__ import annotations

from json import detect_encoding
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.spec import UserError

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


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: lists and objects are nested over {DEEPEST_VALUE} deep. Flatten them.")


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    encoding = detect_encoding(raw)
    try:
        text = raw.decode(encoding)
        if "\0" in text:
            raise UnicodeDecodeError(encoding, raw, raw.index(b"\0"), 0, "NUL")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
