"""Turns a file's bytes into text, however an editor saved them."""

from __future__ import annotations

from json import detect_encoding


def encoding_of(content: bytes) -> str:
    """Names a file's Unicode codec from its first four bytes. That codec drops a byte-order mark as it decodes."""
    return detect_encoding(content)


def decode(content: bytes) -> str:
    """Returns text with Unix line ends. Bytes that are not of the file's encoding become U+FFFD."""
    return content.decode(encoding_of(content), "replace").replace("\r\n", "\n").replace("\r", "\n")
