"""Prints what a use case reports, and puts its questions to the user."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from rollcall.api.dialogue import Dialogue
from rollcall.checks.finding import Finding
from rollcall.cli.findings import print_findings
from rollcall.spec import UserError
from rollcall.wording import inert


class Terminal(Dialogue):
    @property
    def terminal(self) -> int | None:
        return sys.stderr.fileno() if sys.stderr and sys.stderr.isatty() else None

    def tell(self, text: str) -> None:
        print(inert(text), flush=True)

    def warn(self, text: str) -> None:
        print(inert(text), file=sys.stderr, flush=True)

    def show(self, findings: Sequence[Finding]) -> None:
        print_findings(findings)

    def ask(self, question: str, advice: str) -> bool:
        if not _is_interactive():
            raise UserError(f"{question} There is no terminal to ask on, so nothing was done. {advice}")
        return self.offer(question)

    def offer(self, question: str) -> bool:
        if not _is_interactive():
            return False
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def _is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
