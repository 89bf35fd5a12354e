"""Reports once a fault that many entries share."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterable

from rollcall.checks.finding import Finding
from rollcall.config.problem import listing
from rollcall.config.project import Project

_FEWEST_GROUPED = 3  # two findings are as quickly read as one, and each keeps its own suggestion
_MOST_LISTED = 100


def key_listing(keys: Iterable[str]) -> str:
    return listing(keys, _MOST_LISTED)


def by_cause(project: Project, findings: list[Finding]) -> list[Finding]:
    """Merges findings that say the same of several entries into the first of them, which then names the others."""
    starts = _entry_starts(project, {finding.place.file for finding in findings})
    groups: dict[object, list[tuple[str, Finding]]] = {}
    for finding in findings:
        lines, keys = starts.get(finding.place.file, ([], []))
        index = bisect.bisect_right(lines, finding.place.line)
        key = keys[index - 1] if index else ""
        cause = (finding.rule, finding.severity, finding.message.replace(f"`{key}`", "")) if key else finding
        groups.setdefault(cause, []).append((key, finding))
    merged: dict[Finding, Finding | None] = {}
    for (first_key, first), *rest in groups.values():
        if len(others := dict.fromkeys(key for key, _ in rest if key != first_key)) + 1 >= _FEWEST_GROUPED:
            message = f"{first.message} This is in `{first_key}`, and also in {key_listing(others)}."
            merged |= {finding: None for _, finding in rest} | {first: dataclasses.replace(first, message=message)}
    return [shown for finding in findings if (shown := merged.get(finding, finding))]


def _entry_starts(project: Project, files: set[str]) -> dict[str, tuple[list[int], list[str]]]:
    """Lists each file's top-level keys with their lines."""
    starts = {}
    for document in (master.document for master in project.masters if master.document.path in files):
        if isinstance(document.value, dict):
            places = sorted((marks[0].line + 1, key) for key, marks in document.marks[id(document.value)].items())
            starts[document.path] = [line for line, _ in places], [key for _, key in places]
    return starts
