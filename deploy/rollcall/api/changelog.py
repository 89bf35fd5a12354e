"""Appends an entry to perf-changelog.yaml."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import filter as matching
from pathlib import Path

from rollcall.api.dialogue import Blocked
from rollcall.checks.changes import unrecorded_changes
from rollcall.checks.context import Context
from rollcall.checks.engine import as_findings
from rollcall.checks.review import open_context
from rollcall.config.changelog_edit import with_entry
from rollcall.spec import UserError, write_atomically
from rollcall.spec.typos import did_you_mean


def add_entry(
    root: Path, keys: Sequence[str], description: list[str], pr_link: str, base: str | None
) -> tuple[list[str], str]:
    """Records `keys`, or else what has changed and has no entry. Returns the keys recorded, and the file's path."""
    context, _ = open_context(root, base=base)
    project = context.project
    if unreadable := [problem for file in project.masters if not file.document.readable for problem in file.problems]:
        raise Blocked(as_findings(context, "schema", unreadable))
    if not all(line.strip() for line in description):
        raise UserError("-m is empty. Say what changed and why.")
    changed = _unrecorded(context, also_since_head=base is None)
    known = [*changed, *(entry.key for entry in project.entries)]
    for key in keys:
        if not matching(known, key):
            raise UserError(f"no entry matches `{key}`.{did_you_mean(key, known)}")
    if not keys and not context.base:
        raise UserError(
            "without git, nothing says what changed. Name the entries: `rollcall changelog add KEY -m ...`."
        )
    keys, path = list(keys or changed), project.changelog_path
    if keys:
        content = with_entry(path, project.tree.read(path) or b"", keys, description, pr_link)
        write_atomically((root / path).resolve(), content)
    return keys, path


def _unrecorded(context: Context, also_since_head: bool) -> list[str]:
    """Returns the changed entries that `submit`, or the commit hook, would miss in the changelog."""
    bases = [context.base, context.base.earlier] if context.base else []
    if bases and also_since_head:
        bases.append(open_context(context.project.root, base="HEAD")[0].base)
    changes = [change for base in bases if base for change in unrecorded_changes(context.project, base.project)]
    return list(dict.fromkeys(change.entry.key for change in changes))
