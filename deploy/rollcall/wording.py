"""Holds the text helpers that messages, tables and reports share."""

from __future__ import annotations


def plural(count: int, noun: str, many: str = "") -> str:
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def printable(text: str) -> str:
    """Replaces control characters, so that text from a file cannot steer the terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
