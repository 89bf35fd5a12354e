"""Reads the entries of perf-changelog.yaml."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from rollcall.config.document import Document
from rollcall.config.problem import Problem
from rollcall.config.project import Project

RESTORE = "Run `rollcall changelog restore`"
# The usual advice for these, to keep one of the two, would delete somebody's entry.
_AFTER_A_MERGE = {
    "unresolved merge-conflict": f"{RESTORE}, which keeps the entries of both sides.",
    "duplicate key": "If a merge has joined two entries, give each its own `config-keys`, `description` and `pr-link`.",
}


@dataclass(frozen=True)
class ChangelogEntry:
    index: int
    value: Any  # as the file has it, valid or not

    @property
    def patterns(self) -> list[str]:
        keys = self.value.get("config-keys") if isinstance(self.value, dict) else None
        return [key for key in (keys if isinstance(keys, list) else [keys]) if isinstance(key, str)]

    @property
    def text(self) -> str:
        lines = self.value.get("description", "") if isinstance(self.value, dict) else self.value
        return " ".join(map(str, lines if isinstance(lines, list) else [lines]))

    def names(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.patterns)

    def selects(self, key: str, kind: str) -> bool:
        if not self.names(key):
            return False
        kinds = self.value.get("scenario-type")
        return not isinstance(kinds, list) or kind in kinds


def new_entries(project: Project, base: Project | None) -> list[ChangelogEntry]:
    return compared_entries(project, base)[1]


def compared_entries(project: Project, base: Project | None) -> tuple[list[ChangelogEntry], list[ChangelogEntry]]:
    """Returns the entries that only `base` has, and those that only `project` has."""
    if base and base.tree.read(base.changelog_path) == project.tree.read(project.changelog_path):
        return [], []
    return difference(_values(base) if base else [], _values(project))


def difference(old: list[Any], new: list[Any]) -> tuple[list[ChangelogEntry], list[ChangelogEntry]]:
    """Returns the entries that only each list has. Equal ones are counted, since a change may be made twice."""
    differing = (index for index, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    shared = next(differing, min(len(old), len(new)))
    gone, added = ([ChangelogEntry(*item) for item in enumerate(values[shared:], shared)] for values in (old, new))
    for key in (repr, _identity):  # of entries that differ only in their links, the unchanged ones are paired first
        gone, added = _without(gone, added, key), _without(added, gone, key)
    return gone, added


def _without(
    entries: list[ChangelogEntry], others: list[ChangelogEntry], key: Callable[[Any], str]
) -> list[ChangelogEntry]:
    unmatched, left = Counter(key(other.value) for other in others), []
    for entry in entries:
        unmatched[text := key(entry.value)] -= 1
        if unmatched[text] < 0:
            left.append(entry)
    return left


def changelog_problems(document: Document) -> list[Problem]:
    def advised(problem: Problem) -> Problem:
        fix = next((fix for start, fix in _AFTER_A_MERGE.items() if problem.message.startswith(start)), problem.fix)
        return dataclasses.replace(problem, fix=fix)

    return [*map(advised, document.problems)]


def _values(project: Project) -> list[Any]:
    value = project.changelog_file.document.value
    return value if isinstance(value, list) else []


def _identity(value: Any) -> str:
    # Filling in the link of an old entry does not make it vouch for a new change.
    return json.dumps(value | {"pr-link": None} if isinstance(value, dict) else value, sort_keys=True)
