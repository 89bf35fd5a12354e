"""Holds the text helpers that messages, tables and reports share."""

from __future__ import annotations

import re

# These are compiled when they are first used, which most commands never do.
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\))"
_CONTROL = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"


def plural(count: int, noun: str, many: str = "") -> str:
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def first_lines(lines: list[str], most: int) -> list[str]:
    """Cuts a list short, and ends it with a line that counts the rest."""
    return [*lines[:most], f"and {len(lines) - most:,} more"] if len(lines) > most else lines


def without_end(text: str, most: int, mark: str = "…") -> str:
    """Cuts a long text after `most` characters, and marks the cut."""
    return text if len(text) <= most else text[:most] + mark


def without_middle(text: str, most: int, mark: str = " … ") -> str:
    """Keeps `most` characters from the two ends of a long text. A `{}` in `mark` gets the count of the others."""
    half = most // 2
    return text if len(text) <= most else text[:half] + mark.format(f"{len(text) - 2 * half:,}") + text[-half:]


def printable(text: str) -> str:
    """Replaces control characters, so that text from a file cannot steer the terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def inert(text: str) -> str:
    """Keeps a text's lines and tabs, but nothing that steers a terminal or that GitHub Actions takes for a command."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(_CONTROL, " ", re.sub(_ESCAPE, "", text))
    if "::" in text:
        text = re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", text)
    return text.replace("##[", "## [")


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
