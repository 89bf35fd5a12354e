"""Lets a terminal that is not UTF-8 print any text."""

from __future__ import annotations

import codecs
import io
import sys

_SPELLINGS = {"→": "->", "×": "x", "…": "...", "⏎": "\\n", "±": "+/-"}


def print_in_any_locale() -> None:
    codecs.register_error("rollcall", _spelled)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="rollcall")


def _spelled(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    character, end = error.object[error.start], error.start + 1
    if "\udc80" <= character <= "\udcff":  # a byte of a file's name, which must come out as it went in
        return character.encode(errors="surrogateescape"), end
    return _SPELLINGS.get(character) or character.encode("ascii", "backslashreplace").decode(), end
