"""Runs rules, and applies the policy's severities and the files' waivers to what they find."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from rollcall.checks.context import Context
from rollcall.checks.finding import Finding
from rollcall.checks.rules import load_rule
from rollcall.config.problem import BLOCKING, Problem, Severity
from rollcall.config.project import Project

_WAIVER = re.compile(r"#\s*rollcall:\s*allow\s+(?P<rules>[a-z-]+(?:\s*,\s*[a-z-]+)*)(?P<reason>.*)")
_LONGEST_SHOWN = 10_000
_COMPARING_RULES = ("changelog", "line-count")  # all that they find is new


def run_rules(context: Context, names: Iterable[str]) -> list[Finding]:
    """Returns each finding once, sorted by place."""
    findings = []
    for name in names:
        if context.project.policy.severities.get(name) != "off" or _cannot_run_without(context, name):
            findings += as_findings(context, name, load_rule(name).check(context))
    return sorted(findings, key=lambda finding: (finding.place.file, finding.place.line, finding.place.column))


def as_findings(context: Context, name: str, problems: Iterable[Problem]) -> list[Finding]:
    findings = (_finding(context, name, problem) for problem in dict.fromkeys(problems))
    return [finding for finding in findings if finding]


def new_since(then: Project, context: Context, findings: list[Finding]) -> list[Finding]:
    """Leaves out what the same rule found at the base, on a line that read the same.

    Looking at changed lines alone would miss a fault that an edit causes elsewhere, such as a deleted runner.
    """
    if context.project is not context.project.whole:
        then = Project(then.root, then.tree, context.project.master_paths)
    before = Context(then, is_base=True, answers=context.answers)  # offline: old images are not looked up
    names = {finding.rule for finding in findings if finding.rule not in _COMPARING_RULES}
    found_before = run_rules(before, names)
    old = Counter(map(_fingerprint, found_before))
    # Where equal lines are at fault and only some are old, those with the same neighbours as before are the old ones.
    unmoved = {_neighbourhood(before, finding) for finding in found_before}
    new = set()
    for finding in sorted(findings, key=lambda finding: _neighbourhood(context, finding) not in unmoved):
        if old[_fingerprint(finding)]:
            old[_fingerprint(finding)] -= 1
        else:
            new.add(finding)
    return [finding for finding in findings if finding in new]


def _fingerprint(finding: Finding) -> tuple[str, ...]:
    # Without the file, which may have been renamed, and without the numbers of other lines, which may have moved.
    return finding.rule, finding.source.strip(), re.sub(r"line \d+", "", finding.message)


def _neighbourhood(context: Context, finding: Finding) -> str:
    return "\n".join(context.lines(finding.place.file)[max(finding.place.line - 4, 0) : finding.place.line])


def _cannot_run_without(context: Context, name: str) -> bool:
    """Says whether a rule blocks under any policy, as those about unreadable files and missing inputs do."""
    return name == "schema" or (context.submitting and name in ("runner", "image-pullable", "hub"))


def _finding(context: Context, name: str, problem: Problem) -> Finding | None:
    from rollcall.checks.secrets import hide_secrets  # late, since most plans have no finding

    rule, place = load_rule(name), problem.place
    severity: Severity | Literal["off"] = problem.severity or rule.SEVERITY
    if severity == rule.SEVERITY and not (severity == BLOCKING and _cannot_run_without(context, name)):
        severity = context.project.policy.severities.get(name, severity)
    if severity == "off":
        return None
    lines = context.lines(place.file)
    line = lines[place.line - 1] if place.line <= len(lines) else ""
    above = lines[place.line - 2] if 1 < place.line <= len(lines) else ""
    if len(line) + len(above) > _LONGEST_SHOWN:
        line = above = ""
    source = hide_secrets(f"{above}\n{line}")[len(above) + 1 :]  # the line above may be the flag that it belongs to
    suggestion = None
    if problem.replacement is not None and place.end_column and line and source == line:
        suggestion = line[: place.column - 1] + problem.replacement + line[place.end_column - 1 :]
    message, fix = hide_secrets(problem.message), hide_secrets(problem.fix)
    finding = Finding(name, severity, place, message, rule.WHY, fix, source, suggestion)
    for waiver in (_WAIVER.search(line), _WAIVER.match(above.strip())):
        if waiver and name in re.split(r"\s*,\s*", waiver["rules"]):
            if severity != BLOCKING and re.search(r"\w", waiver["reason"]):
                return None
            why_not = (
                "A comment cannot waive a blocking finding." if severity == BLOCKING else "The waiver needs a reason."
            )
            return dataclasses.replace(finding, fix=f"{fix} {why_not}")
    return finding
