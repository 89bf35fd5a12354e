"""Writes GitHub's Markdown, in which the user's text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rollcall.wording import one_line, printable, without_end

_LONGEST_SPAN = 300


def prose(text: str) -> str:
    """Escapes the text outside code spans, so that it cannot become HTML, a link or a mention."""
    pieces = re.split(r"((?<!`)`[^`]+`(?!`))", printable(text))
    pieces[::2] = [re.sub(r"[<>&\[\]*_@`\\]", lambda found: f"&#{ord(found[0])};", piece) for piece in pieces[::2]]
    return "".join(pieces)


def fenced(code: str, language: str) -> str:
    fence = backticks(code, 3)
    return f"{fence}{language}\n{code}\n{fence}"


def code_span(text: str) -> str:
    text = one_line(without_end(text, _LONGEST_SPAN, "..."))
    fence, gap = backticks(text), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """Lays out a table. It escapes each bar, since one ends a cell even inside a code span."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def backticks(text: str, fewest: int = 1) -> str:
    """Returns a fence that is longer than any run of backticks in the text."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
