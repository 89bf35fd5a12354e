"""Lets a use case report to its caller and ask for a decision, without knowing whether there is a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rollcall.checks.finding import Finding, blocks
from rollcall.spec import UserError


class Blocked(UserError):
    """A blocking finding stopped the work. `findings` has all findings, including those that do not block."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(list(findings))
        self.findings = list(findings)

    def __str__(self) -> str:
        blocking = (each for each in self.findings if blocks([each]))
        return "\n".join(f"{each.place}: [{each.rule}] {each.message} {each.fix}" for each in blocking)


class Dialogue:
    """Collects what a use case reports, and answers no question. The command line's subclass prints and prompts."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.findings: list[Finding] = []

    @property
    def terminal(self) -> int | None:
        """Gives a file descriptor on which progress bars may be drawn."""
        return None

    def tell(self, text: str) -> None:
        self.notes.append(text)

    def warn(self, text: str) -> None:
        self.notes.append(text)

    def show(self, findings: Sequence[Finding]) -> None:
        self.findings += findings

    def ask(self, question: str, advice: str) -> bool:
        """Asks a question that needs an answer. `advice` names the options that would have answered it."""
        raise UserError(f"{question} Nothing was done. {advice} In Python, an option is a keyword argument.")

    def offer(self, question: str) -> bool:
        """Asks a question to which no answer means no."""
        return False

    def stop_if_blocked(self, findings: Sequence[Finding]) -> None:
        """Shows the findings, and raises Blocked if one of them blocks."""
        self.show(findings)
        if blocks(findings):
            raise Blocked(findings)
