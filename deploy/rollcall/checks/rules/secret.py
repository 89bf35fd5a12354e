"""No config holds a secret's value."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.checks.secrets import secret_spans
from rollcall.config.problem import BLOCKING, Place, Problem

SEVERITY = BLOCKING
WHY = "Configs are committed, and their values are copied into specs and logs that others read."

_FIX = "Remove it and revoke it. Export it in your shell, and list the variable's name under the runner's `env`."


def check(context: Context) -> Iterator[Problem]:
    project = context.project
    for file in (*project.masters, *project.runners_files, project.policy_file, project.changelog_file):
        text, line, counted = file.document.text, 1, 0
        for start, end in secret_spans(text, prose=file is project.changelog_file):
            line, counted = line + text.count("\n", counted, start), start
            column = start - text.rfind("\n", 0, start)
            yield Problem(
                Place(file.document.path, line, column, column + end - start), "this looks like a secret.", _FIX
            )
    for point in context.points if context.submitting else ():
        given = repr([point.settings, point.entry.model])
        if any(given[start:end] not in point.entry.document.text for start, end in secret_spans(given)):
            yield Problem(point.entry.place, "a value given with --set looks like a secret.", _FIX)
