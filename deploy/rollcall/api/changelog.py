"""Adds entries to perf-changelog.yaml, and restores those that a merge or an edit has put at risk."""

from __future__ import annotations

import os
from collections.abc import Sequence
from fnmatch import filter as matching
from pathlib import Path
from typing import NamedTuple

from rollcall.api.dialogue import Blocked
from rollcall.checks.changes import lost_entries, unrecorded_changes
from rollcall.checks.context import Context
from rollcall.checks.engine import as_findings
from rollcall.checks.review import open_context
from rollcall.config.changelog import changelog_problems
from rollcall.config.changelog_edit import with_both_sides, with_copies, with_entry
from rollcall.config.git import Git
from rollcall.config.project import load_project
from rollcall.config.tree import WorkTree
from rollcall.spec import UserError, write_atomically
from rollcall.spec.typos import did_you_mean

ATTRIBUTES = ".gitattributes"


class Written(NamedTuple):
    path: str
    keys: list[str]  # none where nothing was to be added
    attributes: str | None  # the file of git's attributes, if it was changed too


def add_entry(root: Path, keys: Sequence[str], description: list[str], pr_link: str, base: str | None) -> Written:
    """Records `keys`, or else what has changed and has no entry."""
    context, git = open_context(root, base=base)
    project = context.project
    if unreadable := [problem for file in project.masters if not file.document.readable for problem in file.problems]:
        raise Blocked(as_findings(context, "schema", unreadable))
    if problems := changelog_problems(project.changelog_file.document):
        raise Blocked(as_findings(context, "schema", problems))
    if not all(line.strip() for line in description):
        raise UserError("-m is empty. Say what changed and why.")
    changed = _unrecorded(context)
    known = [*changed, *(entry.key for entry in project.entries)]
    for key in keys:
        if not matching(known, key):
            raise UserError(f"no entry matches `{key}`.{did_you_mean(key, known)}")
    if not keys and not context.base:
        raise UserError(
            "without git, nothing says what changed. Name the entries: `rollcall changelog add KEY -m ...`."
        )
    keys, path = list(keys or changed), project.changelog_path
    if not keys:
        return Written(path, keys, None)
    content = with_entry(path, project.tree.read(path) or b"", keys, description, pr_link, os.urandom(3).hex())
    write_atomically((root / path).resolve(), content)
    return Written(path, keys, _merge_by_union(git, path) if git else None)


def restore_entries(root: Path, base: str | None) -> tuple[str, int, bool]:
    """Keeps both sides of a conflict, and puts back the entries that the base has.

    Returns the file's path, the number of entries appended, and whether the file has changed.
    """
    context, _ = open_context(root, base=base)
    path = context.project.changelog_path
    before = context.project.tree.read(path) or b""
    content, count = with_both_sides(path, before)
    if content != before:
        write_atomically((root / path).resolve(), content)
    for then, removed, _ in lost_entries(load_project(root), context.base) if context.base else ():
        if removed and then.project:
            content = with_copies(path, content, then.project.changelog_file.document, removed)
            count += len(removed)
    if content != before:
        write_atomically((root / path).resolve(), content)
    return path, count, content != before


def union_attribute(path: str) -> bytes:
    """Returns the line that has git keep the new entries of both sides of a merge."""
    return f"/{path} merge=union\n".encode()


def _merge_by_union(git: Git, path: str) -> str | None:
    """Has git merge the changelog by union, unless it has a `merge` attribute.

    Returns the file that it wrote, if any.
    """
    if not git.ask("check-attr", "merge", "--", path).endswith(": unspecified"):
        return None
    content = WorkTree(git.root).read(ATTRIBUTES) or b""
    write_atomically(git.root / ATTRIBUTES, content + b"\n" * (content[-1:] not in b"\n") + union_attribute(path))
    return ATTRIBUTES


def _unrecorded(context: Context) -> list[str]:
    bases = [context.base, context.base.earlier] if context.base else []
    changes = [change for base in bases if base for change in unrecorded_changes(context.project, base.project)]
    return list(dict.fromkeys(change.entry.key for change in changes))
