"""Formats findings for other programs: as JSON, GitHub's annotations, SARIF or a Markdown review."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from rollcall.checks.finding import Finding
from rollcall.checks.rules import load_rule
from rollcall.cli.findings import tally
from rollcall.config.problem import BLOCKING, INFO, WARNING
from rollcall.markdown import fenced, prose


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
    driver = {"name": "rollcall", "rules": [*map(_sarif_rule, dict.fromkeys(finding.rule for finding in findings))]}
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": list(map(_sarif_result, findings))}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _sarif_rule(name: str) -> dict[str, Any]:
    """Describes a rule in SARIF, with all three descriptions that GitHub requires."""
    rule = load_rule(name)
    summary = (rule.__doc__ or name).partition("\n")[0]
    return {
        "id": name,
        "shortDescription": _sarif_text(summary),
        "fullDescription": _sarif_text(rule.WHY),
        "help": _sarif_text(f"{summary} {rule.WHY} Rollcall's docs/rules.md has an example under `{name}`."),
    }


def _sarif_text(text: str) -> dict[str, str]:
    """Escapes what SARIF 2.1.0 reads as a placeholder, `{0}`, or a link, `[text](0)` (its 3.11.5 and 3.11.6)."""
    unlinked = re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)
    return {"text": re.sub("[{}]", r"\g<0>\g<0>", unlinked)}


def _sarif_result(finding: Finding) -> dict[str, Any]:
    place = finding.place
    artifact = {"uri": quote(place.file)}
    region = {"startLine": place.line, "startColumn": place.column}
    region |= {"endColumn": place.end_column} if place.end_column else {}
    result: dict[str, Any] = {
        "ruleId": finding.rule,
        "level": {BLOCKING: "error", WARNING: "warning", INFO: "note"}[finding.severity],
        "message": _sarif_text(f"{finding.message} {finding.fix}"),
        "locations": [{"physicalLocation": {"artifactLocation": artifact, "region": region}}],
    }
    if finding.suggestion is not None:
        replacement = {"deletedRegion": {"startLine": place.line}, "insertedContent": {"text": finding.suggestion}}
        result["fixes"] = [{"artifactChanges": [{"artifactLocation": artifact, "replacements": [replacement]}]}]
    return result


def as_markdown(findings: Sequence[Finding]) -> str:
    parts = [f"**rollcall check**: {tally(findings)}."]
    for finding in findings:
        parts.append(prose(f"### {finding.severity.capitalize()}: `{finding.rule}` at `{finding.place}`"))
        parts.append(prose(finding.message[:1].upper() + finding.message[1:]))
        if finding.source.strip():
            parts.append(fenced(finding.source, "sh" if finding.place.file.endswith(".sh") else "yaml"))
        parts.append(f"**Why it matters:** {finding.why}\n\n**Fix:** {prose(finding.fix)}")
        if finding.suggestion is not None:
            parts.append(fenced(finding.suggestion, "suggestion"))
    return "\n\n".join(parts)


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {
    "json": as_json,
    "github": as_github,
    "sarif": as_sarif,
    "markdown": as_markdown,
}
