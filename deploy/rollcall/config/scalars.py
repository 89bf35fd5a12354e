"""Reads YAML's plain scalars as their writer means them.

YAML 1.1, which PyYAML follows, takes `1e-6` for text, `4:00:00` for 14400 and `010` for 8. Here only the numbers of
YAML 1.2 and true/false get a type. Whatever else a setting needs (`no`, `"8"`, `1.10`) is decided by its schema, in
`coerce`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any

_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST_EXACT = 2**53


def plain_value(text: str) -> Any:
    if len(text) > 40:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text[0] == "0" and _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text)):
        return text
    if text.lstrip("+-").replace("_", "").isdigit():
        return int(text)
    return int(number) if number.is_integer() and abs(number) < _LARGEST_EXACT else number


def coerce(value: Any, written: str, types: Collection[str]) -> Any:
    """Converts `value` to one of the JSON `types` by how it was written, or returns None if that is a guess."""
    if value is None or isinstance(value, dict | list):
        return None
    if "boolean" in types and written.strip().lower() in _BOOLEANS:
        return _BOOLEANS[written.strip().lower()]
    number = plain_value(written.strip())
    if (type(number) is int and "integer" in types) or (type(number) in (int, float) and "number" in types):
        return number
    return written if "string" in types else None


def spellings(types: Collection[str]) -> list[str]:
    """Returns patterns for the text that `coerce` reads as one of the JSON `types`."""
    words = ["".join(f"[{letter}{letter.upper()}]" for letter in word) for word in _BOOLEANS]
    whole = r"[-+]?[0-9]+(_[0-9]+)*(\.0*|(\.[0-9]*)?[eE]\+?[0-9]+)?"
    patterns = {
        "boolean": words,
        "integer": [whole, _OTHER_BASE.pattern],
        "number": [_NUMBER.pattern, _OTHER_BASE.pattern],
    }
    return [pattern for name in types for pattern in patterns.get(name, ())]
