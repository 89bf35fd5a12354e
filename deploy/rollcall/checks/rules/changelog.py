"""Each entry whose meaning changed is named by a new entry of perf-changelog.yaml."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import filter as matching

from rollcall.checks.changes import REMOVED, unrecorded_changes
from rollcall.checks.context import Context
from rollcall.config.changelog import ChangelogEntry
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem, listing
from rollcall.spec.typos import nearest

SEVERITY = BLOCKING
WHY = "The changelog says why results moved, and tells `--changed` what to run."

_ADD = 'Run `rollcall changelog add -m "what and why"`'
_LINK = re.compile(r"https?://[^\s/]+/\S*\d\S*")


def check(context: Context) -> Iterator[Problem]:
    project, base = context.project.whole, context.base
    if not base:
        return
    document = project.changelog_file.document
    if base.caveat:
        message = f"{base.caveat[0]}, so only uncommitted changes were compared with the changelog."
        yield Problem(Place(document.path), message, base.caveat[1], severity=WARNING)
    if not document.readable:  # the schema rule reports it
        return
    if base.project is None:  # where history starts, nothing has moved yet
        if changes := unrecorded_changes(project, None):
            message = (
                f"the project's first commit has no changelog entry for {listing((c.entry.key for c in changes), 3)}."
            )
            yield Problem(changes[0].entry.place, message, f"{_ADD}.", severity=WARNING)
        return
    reported = set()
    for compared in filter(None, (base, base.earlier)):
        for change in unrecorded_changes(project, compared.project):
            if (key := change.entry.key) in reported:
                continue
            reported.add(key)
            message = f"`{key}` {change.kind} since {compared.name}, but no new entry of {document.path} names it."
            fix = f"{_ADD}, and stage the changelog too." if base.name == "HEAD" else f"{_ADD}."
            if change.kind == REMOVED:
                yield Problem(Place(document.path), message, fix, severity=WARNING)
            else:
                yield Problem(change.entry.place, message, fix)
    for entry in context.new_changes:
        if isinstance(entry.value, dict):
            yield from _judge(context, entry)


def _judge(context: Context, entry: ChangelogEntry) -> Iterator[Problem]:
    project, value = context.project.whole, entry.value
    document = project.changelog_file.document
    link = value.get("pr-link")
    if isinstance(link, str) and link and not _LINK.fullmatch(link):
        place = document.value_place(value, "pr-link")
        if link.upper() in ("TBD", "TODO") or link.startswith(("https://", "http://")):  # such as .../pull/XXX
            yield Problem(
                place,
                f"`pr-link` is still {link}.",
                "Fill in the pull request's URL once it is open.",
                severity=WARNING,
            )
        else:
            yield Problem(place, f"`pr-link` is `{link}`, not a URL.", "Give the pull request's URL, or `TBD`.", "TBD")
    patterns = value.get("config-keys")
    if not isinstance(patterns, list) or not all(master.document.readable for master in project.masters):
        return
    keys = [known.key for known in project.entries]
    for index, pattern in enumerate(patterns):
        if isinstance(pattern, str) and not matching(keys, pattern) and not matching(_former_keys(context), pattern):
            near = nearest(pattern, keys)
            fix = f"Did you mean `{near}`?" if near else "Correct it, or remove it."
            yield Problem(document.value_place(patterns, index), f"`{pattern}` matches no entry.", fix, near, WARNING)


def _former_keys(context: Context) -> list[str]:
    return [entry.key for entry in context.base.project.entries] if context.base and context.base.project else []
