"""Picks the lines of a script's logs that say why it failed."""

from __future__ import annotations

import re
from pathlib import Path

_ERROR = re.compile(r"\b\w*(Error|Exception)\b: \S|\b(ERROR|FAIL|error): |: command not found|: unbound variable")
_NOISE = re.compile(r"\++ |\s*$")  # what `set -x` prints, and blank lines
_LAST_BYTES = 2**22
_ERRORS, _LAST_LINES = 4, 8


def excerpts(log: Path, start: int, results: Path) -> str:
    """Quotes the script's output since the byte `start`, and the errors of its servers' logs that are not in it.

    A script without `set -e` goes on after an error, so its cause may be anywhere, or in a server's log alone.
    """
    lines = _lines(log, start)
    last = lines[-_LAST_LINES:]
    shown = {log: [line for line in _errors(lines) if line not in last] + last}
    for other in sorted({*results.glob("*.log"), *results.glob("results/*.log")}):
        shown[other] = [line for line in _errors(_lines(other)) if line not in shown[log]]
    return "".join(
        f"\nFrom {path}:" + "".join(f"\n  {line[:600]}" for line in its) for path, its in shown.items() if its
    )


def _errors(lines: list[str]) -> list[str]:
    """Picks a log's first errors, which later ones echo, and its last, in case the script outlived the first."""
    found = list(dict.fromkeys(line for line in lines if _ERROR.search(line) and not re.search("WARNING|INFO", line)))
    return found[:_ERRORS] + found[_ERRORS:][-1:]


def _lines(path: Path, start: int = 0) -> list[str]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - _LAST_BYTES))
        return [line for line in file.read().decode(errors="replace").splitlines() if not _NOISE.match(line)]
