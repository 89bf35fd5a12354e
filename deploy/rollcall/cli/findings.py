"""Prints findings as text for a terminal."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from rollcall.checks.finding import Finding
from rollcall.config.problem import BLOCKING, INFO, WARNING
from rollcall.wording import inert, plural, printable

_COLOURS = {BLOCKING: "1;31", WARNING: "1;33", INFO: "1;36"}
_WIDTH = 160  # of a source line


def print_findings(findings: Sequence[Finding], file: TextIO | None = None) -> None:
    """Prints the findings, by default to standard error."""
    file = file or sys.stderr
    colour = file.isatty() and not os.environ.get("NO_COLOR")
    explained: set[str] = set()
    for finding in findings:
        print("\n".join(_lines(finding, colour, explain=finding.rule not in explained)), end="\n\n", file=file)
        explained.add(finding.rule)


def tally(findings: Sequence[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    nouns = {BLOCKING: "blocking finding", WARNING: "warning", INFO: "note"}
    return ", ".join(plural(counts[name], noun) for name, noun in nouns.items() if counts[name]) or "No findings"


def _shown(text: str) -> str:
    return inert(printable(text))


def _lines(finding: Finding, colour: bool, explain: bool) -> Iterator[str]:
    def painted(text: str) -> str:
        return f"\x1b[{_COLOURS[finding.severity]}m{text}\x1b[0m" if colour else text

    place = finding.place
    yield f"{place}:{place.column}: {painted(finding.severity)} [{finding.rule}] {_shown(finding.message)}"
    if finding.source.strip():
        start = max(0, place.column - _WIDTH + 40)
        width = min((place.end_column or place.column + 1) - place.column, _WIDTH)
        yield f"{place.line:>6} | {_shown(finding.source[start : start + _WIDTH])}"
        yield f"{'':>6} | {' ' * (place.column - 1 - start)}{painted('^' * max(width, 1))}"
    if explain:
        yield f"   why: {finding.why}"
    yield f"   fix: {_shown(finding.fix)}"
