"""Master, runners, policy and changelog files are sound YAML and match their schemas."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from rollcall.checks.causes import key_listing
from rollcall.checks.context import Context
from rollcall.checks.rules import RULES
from rollcall.config.changelog import changelog_problems
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem, listing
from rollcall.config.project import Project
from rollcall.spec.typos import nearest

SEVERITY = BLOCKING
WHY = "A file that is misread runs other jobs than its author meant, or none."


def check(context: Context) -> Iterator[Problem]:
    project = context.project
    yield from _with_entries(project)
    yield from context.expansion[1]
    for document in (master.document for master in project.masters):
        if document.readable and not document.text.strip():
            fix = "Restore it if a save went wrong, or remove it."
            yield Problem(Place(document.path), "this master file is empty.", fix, severity=WARNING)
    yield from project.policy_file.problems
    yield from _unknown_rules(context)
    changelog = project.changelog_file
    yield from changelog_problems(changelog.document)
    new = {change.index for change in context.new_changes} if changelog.failures else set()
    # Old entries are history, which nobody should have to rewrite.
    yield from (problem for path, problem in changelog.failures if not path or not context.base or path[0] in new)


def _with_entries(project: Project) -> Iterator[Problem]:
    """Yields the project's problems. One in a YAML anchor also names the entries that it reaches."""
    reached: dict[Problem, dict[str, None]] = {}
    for path, problem in (failure for master in project.masters for failure in master.failures):
        reached.setdefault(problem, {}).update(dict.fromkeys(path[:1]))
    for problem in dict.fromkeys(project.problems):
        keys = reached.get(problem, {})
        fix = f"{problem.fix} It reaches {key_listing(keys)}."
        yield dataclasses.replace(problem, fix=fix) if len(keys) > 1 else problem


def _unknown_rules(context: Context) -> Iterator[Problem]:
    severities = context.project.policy.severities
    for name in severities:
        place = context.project.policy_file.document.key_place(severities, name)
        if name not in RULES:
            near = nearest(name, RULES)
            fix = f"Did you mean `{near}`?" if near else f"The rules are {listing(RULES, len(RULES))}."
            yield Problem(place, f"there is no rule `{name}`.", fix, near)
        elif name == "schema" and severities[name] != BLOCKING:
            yield Problem(place, "`schema` always blocks: the other rules depend on it.", "Remove this line.")
