"""Defines a finding, which is a rule's problem as it is reported."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from rollcall.config.problem import BLOCKING, Place, Severity


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    place: Place
    message: str
    why: str
    fix: str
    source: str  # the line, with any secret in it hidden
    suggestion: str | None = None  # what should stand in the line's place


def blocks(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == BLOCKING for finding in findings)
