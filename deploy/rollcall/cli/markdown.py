"""Writes GitHub's Markdown, in which a config's text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rollcall.wording import one_line, printable

_LONGEST_SPAN = 300


def prose(text: str) -> str:
    """Outside code spans, what a config holds must not become HTML, a link or a mention."""
    pieces = re.split(r"((?<!`)`[^`]+`(?!`))", printable(text))
    pieces[::2] = [re.sub(r"[<>&\[\]*_@`\\]", lambda found: f"&#{ord(found[0])};", piece) for piece in pieces[::2]]
    return "".join(pieces)


def fenced(code: str, language: str) -> str:
    fence = _backticks(code, 3)
    return f"{fence}{language}\n{code}\n{fence}"


def code_span(text: str) -> str:
    text = one_line(text if len(text) <= _LONGEST_SPAN else f"{text[:_LONGEST_SPAN]}...")
    fence, gap = _backticks(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A bar ends a cell even inside a code span, and a backslash before it may undo its escape."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(re.sub(r"(\\*)\|", r"\1\1\\|", cell) for cell in line) + " |" for line in lines)


def _backticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
