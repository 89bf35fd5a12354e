"""Turns a file's bytes into text, however an editor saved them."""

from __future__ import annotations

import codecs
import re

_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def encoding_of(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    if re.match(rb"[^\0]\0[^\0]\0", content):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"\0[^\0]\0[^\0]", content) else "utf-8"


def decode(content: bytes) -> str:
    """Text with Unix line ends. Bytes that are not of the file's encoding become U+FFFD."""
    return content.decode(encoding_of(content), "replace").replace("\r\n", "\n").replace("\r", "\n")
