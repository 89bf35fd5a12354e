"""Formats findings for other programs: as JSON, GitHub's annotations, SARIF or a Markdown review."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from rollcall.checks.finding import Finding
from rollcall.cli.findings import tally
from rollcall.config.problem import BLOCKING, INFO, WARNING
from rollcall.wording import printable


def as_json(findings: Sequence[Finding]) -> str:
    records = [
        {
            "rule": finding.rule,
            "severity": finding.severity,
            "file": finding.place.file,
            "line": finding.place.line,
            "column": finding.place.column,
            "message": finding.message,
            "why": finding.why,
            "fix": finding.fix,
        }
        for finding in findings
    ]
    return json.dumps(records, indent=2)


def as_github(findings: Sequence[Finding]) -> str:
    def escaped(text: str, special: str = "") -> str:
        return re.sub(f"[%\r\n{special}]", lambda found: f"%{ord(found[0]):02X}", text)

    lines = []
    for finding in findings:
        place, level = finding.place, {BLOCKING: "error", WARNING: "warning", INFO: "notice"}[finding.severity]
        where = f"file={escaped(place.file, ':,')},line={place.line},col={place.column}"
        text = escaped(f"{finding.message}\nWhy: {finding.why}\nFix: {finding.fix}")
        lines.append(f"::{level} {where},title={finding.rule}::{text}")
    return "\n".join([*lines, f"{tally(findings)}."])


def as_sarif(findings: Sequence[Finding]) -> str:
    whys = {finding.rule: finding.why for finding in findings}
    driver = {
        "name": "rollcall",
        "rules": [{"id": rule, "fullDescription": {"text": why}} for rule, why in whys.items()],
    }
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": list(map(_sarif_result, findings))}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _sarif_result(finding: Finding) -> dict[str, Any]:
    place = finding.place
    artifact = {"uri": quote(place.file)}
    region = {"startLine": place.line, "startColumn": place.column}
    region |= {"endColumn": place.end_column} if place.end_column else {}
    result: dict[str, Any] = {
        "ruleId": finding.rule,
        "level": {BLOCKING: "error", WARNING: "warning", INFO: "note"}[finding.severity],
        "message": {"text": f"{finding.message} {finding.fix}"},
        "locations": [{"physicalLocation": {"artifactLocation": artifact, "region": region}}],
    }
    if finding.suggestion is not None:
        replacement = {"deletedRegion": {"startLine": place.line}, "insertedContent": {"text": finding.suggestion}}
        result["fixes"] = [{"artifactChanges": [{"artifactLocation": artifact, "replacements": [replacement]}]}]
    return result


def as_markdown(findings: Sequence[Finding]) -> str:
    parts = [f"**rollcall check**: {tally(findings)}."]
    for finding in findings:
        parts.append(_prose(f"### {finding.severity.capitalize()}: `{finding.rule}` at `{finding.place}`"))
        parts.append(_prose(finding.message[:1].upper() + finding.message[1:]))
        if finding.source.strip():
            parts.append(_fenced(finding.source, "sh" if finding.place.file.endswith(".sh") else "yaml"))
        parts.append(f"**Why it matters:** {finding.why}\n\n**Fix:** {_prose(finding.fix)}")
        if finding.suggestion is not None:
            parts.append(_fenced(finding.suggestion, "suggestion"))
    return "\n\n".join(parts)


def _prose(text: str) -> str:
    """Outside code spans, what a config holds must not become HTML, a link or a mention."""
    pieces = re.split(r"((?<!`)`[^`]+`(?!`))", printable(text))
    pieces[::2] = [re.sub(r"[<>&\[\]*_@`\\]", lambda found: f"&#{ord(found[0])};", piece) for piece in pieces[::2]]
    return "".join(pieces)


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {
    "json": as_json,
    "github": as_github,
    "sarif": as_sarif,
    "markdown": as_markdown,
}
