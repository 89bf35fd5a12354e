"""Which entries differ from those of the base in what they mean, however the files are written."""

from __future__ import annotations

import json
from dataclasses import dataclass

from rollcall.config.changelog import new_entries
from rollcall.config.entry import TEXT_FIELDS, Entry
from rollcall.config.project import Project
from rollcall.sweep.expand import TooManyJobsError, expand

ADDED, CHANGED, REMOVED = "is new", "changed", "was removed"


@dataclass(frozen=True)
class Change:
    entry: Entry  # of the base, if it was removed
    kind: str


def unrecorded_changes(project: Project, base: Project | None) -> list[Change]:
    """Returns the changes that no new changelog entry names."""
    changes = _changes(project, base)
    recorded = new_entries(project, base) if changes else []
    return [change for change in changes if not any(entry.names(change.entry.key) for entry in recorded)]


def _changes(project: Project, base: Project | None) -> list[Change]:
    if base is None:
        return [Change(entry, ADDED) for entry in project.entries]
    paths = {*project.master_paths, *base.master_paths}
    if all(project.tree.read(path) == base.tree.read(path) for path in paths):
        return []
    before = {entry.key: entry for entry in base.entries}
    changes = []
    for entry in project.entries:
        if (old := before.get(entry.key)) is None:
            changes.append(Change(entry, ADDED))
        elif old.mapping != entry.mapping and _meaning(project, old) != _meaning(project, entry):
            changes.append(Change(entry, CHANGED))
    if all(master.document.readable for master in project.masters):
        kept = {entry.key for entry in project.entries}
        changes += [Change(entry, REMOVED) for key, entry in before.items() if key not in kept]
    return changes


def _meaning(project: Project, entry: Entry) -> object:
    """The result is equal for entries that give the same jobs, whatever their order, defaults or ranges."""
    if not all(scenario.complete for scenario in entry.scenarios):
        return entry.mapping
    try:
        points = expand(project, [entry])
    except TooManyJobsError:
        return entry.mapping
    jobs = [
        [
            p.scenario.kind,
            p.scenario.name,
            p.scenario.after,
            p.scenario.mapping.get("gate"),
            p.settings,
            p.time_limit_minutes,
        ]
        for p in points
    ]
    fields = [entry.mapping.get(name) for name in TEXT_FIELDS]
    return (
        fields,
        entry.multinode,
        entry.mapping.get("disagg", False),
        sorted(json.dumps(job, sort_keys=True) for job in jobs),
    )
