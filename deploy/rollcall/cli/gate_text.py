"""Formats a gate's report as plain text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rollcall.wording import inert, printable

if TYPE_CHECKING:
    from rollcall.evidence.verdict import GateReport


def gate_text(report: GateReport, with_rules: bool = False) -> str:
    lines = [f"{report.kind} gate: {report.candidate} against {report.baseline}"]
    for comparison in report.comparisons:
        lines += [f"{comparison.title}: {comparison.verdict}"] if comparison.title else []
        verdicts = max(len(condition.verdict) for condition in comparison.conditions)
        names = max(len(condition.name) for condition in comparison.conditions)
        for condition in comparison.conditions:
            lines.append(f"  {condition.verdict:{verdicts}}  {condition.name:{names}}  {condition.figures}")
            lines += [f"{'':{verdicts + names + 6}}({condition.rule})"] if with_rules and condition.rule else []
    lines.append(f"{report.verdict.upper()}: {report.reason}")
    return inert("\n".join(map(printable, lines)))
