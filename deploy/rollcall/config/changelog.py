"""The entries of perf-changelog.yaml."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from rollcall.config.project import Project


@dataclass(frozen=True)
class ChangelogEntry:
    index: int
    value: Any  # as the file has it, valid or not

    @property
    def patterns(self) -> list[str]:
        keys = self.value.get("config-keys") if isinstance(self.value, dict) else None
        return [key for key in (keys if isinstance(keys, list) else [keys]) if isinstance(key, str)]

    def names(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.patterns)

    def selects(self, key: str, kind: str) -> bool:
        if not self.names(key):
            return False
        kinds = self.value.get("scenario-type")
        return not isinstance(kinds, list) or kind in kinds


def new_entries(project: Project, base: Project | None) -> list[ChangelogEntry]:
    """Returns the entries that `base` lacks. Equal entries are counted, since the same change may be made twice."""
    if base and base.tree.read(base.changelog_path) == project.tree.read(project.changelog_path):
        return []
    old = Counter(map(_identity, _values(base) if base else ()))
    new = []
    for index, value in enumerate(_values(project)):
        if old[identity := _identity(value)]:
            old[identity] -= 1
        else:
            new.append(ChangelogEntry(index, value))
    return new


def _values(project: Project) -> list[Any]:
    value = project.changelog_file.document.value
    return value if isinstance(value, list) else []


def _identity(value: Any) -> str:
    # Filling in the link of an old entry does not make it vouch for a new change.
    return json.dumps(value | {"pr-link": None} if isinstance(value, dict) else value, sort_keys=True)
