"""Finds the entries that differ from those of the base in what they mean, however the files are written."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rollcall.checks.history import Base
from rollcall.config.changelog import ChangelogEntry, compared_entries, new_entries
from rollcall.config.entry import TEXT_FIELDS, Entry
from rollcall.config.paths import IMAGE_LOCK
from rollcall.config.project import Project
from rollcall.registry.images import container_images
from rollcall.registry.lock import moved_pins
from rollcall.sweep.axes import flatten
from rollcall.sweep.expand import Point, TooManyJobsError, expand, with_variants

ADDED, CHANGED, REMOVED = "added", "changed", "removed"
_ALIKE = 0.8  # the share of a description that a corrected typo leaves


@dataclass(frozen=True)
class Change:
    entry: Entry  # of the base, if it was removed
    kind: str
    causes: tuple[str, ...] = ()  # the fields and settings that differ


def unrecorded_changes(project: Project, base: Project | None) -> list[Change]:
    """Returns the changes that no new changelog entry names."""
    if base is None:
        changes = [Change(entry, ADDED) for entry in project.entries]
    else:
        changes = list({c.entry.key: c for c in (*_relocked(project, base), *_edited(project, base))}.values())
    recorded = new_entries(project, base) if changes else []
    return [change for change in changes if not any(entry.names(change.entry.key) for entry in recorded)]


class Lost(NamedTuple):
    since: Base
    removed: list[ChangelogEntry]  # as they stand there
    reworded: list[tuple[ChangelogEntry, ChangelogEntry]]


def lost_entries(project: Project, base: Base) -> Iterator[Lost]:
    """Finds the entries of earlier changelogs that today's lacks, each in the newest that has it."""
    seen: list[object] = []
    for then in filter(None, (base.head, base, base.earlier)):
        gone, new = compared_entries(project, then.project) if then.project else ([], [])
        lost = Lost(then, [], [])
        for old in (old for old in gone if (old.patterns, old.text) not in seen):
            if successor := next((each for each in new if _is_reworded(old, each)), None):
                new.remove(successor)
                lost.reworded.append((old, successor))
            else:
                lost.removed.append(old)
        seen += [(old.patterns, old.text) for old in gone]
        yield lost


def _is_reworded(old: ChangelogEntry, new: ChangelogEntry) -> bool:
    """Says whether the new changelog entry is the old one in other words."""
    from difflib import SequenceMatcher

    if old.patterns != new.patterns:
        return old.text == new.text and set(old.patterns) <= set(new.patterns)
    # Two descriptions that differ in a number are of two changes, however alike they read.
    has_same_numbers = re.findall(r"\d+", old.text) == re.findall(r"\d+", new.text)
    return old.text in new.text or (has_same_numbers and SequenceMatcher(None, old.text, new.text).ratio() >= _ALIKE)


def _relocked(project: Project, base: Project) -> list[Change]:
    moved = moved_pins(project.root, base.tree, project.tree)
    users = container_images(project, with_variants(project)) if moved else {}
    return [
        Change(entry, CHANGED, (f"the digest of {image} in {IMAGE_LOCK}",))
        for image, entries in users.items()
        if str(image) in moved
        for entry in entries
    ]


def _edited(project: Project, base: Project) -> list[Change]:
    paths = {*project.master_paths, *base.master_paths}
    if all(project.tree.read(path) == base.tree.read(path) for path in paths):
        return []
    before = {entry.key: entry for entry in base.entries}
    changes = []
    for entry in project.entries:
        if (old := before.get(entry.key)) is None:
            changes.append(Change(entry, ADDED))
        elif old.mapping != entry.mapping and (causes := _causes(project, old, entry)):
            changes.append(Change(entry, CHANGED, causes))
    if all(master.document.readable for master in project.masters):
        kept = {entry.key for entry in project.entries}
        changes += [Change(entry, REMOVED) for key, entry in before.items() if key not in kept]
    return changes


def _causes(project: Project, old: Entry, new: Entry) -> tuple[str, ...]:
    """Names the fields and settings in which two entries' jobs differ.

    Order, defaults and ranges make no difference.
    """
    fields = [name for name in TEXT_FIELDS if old.mapping.get(name) != new.mapping.get(name)]
    fields += [name for name in ("multinode", "disagg") if old.mapping.get(name, False) != new.mapping.get(name, False)]
    then, now = _jobs(project, old), _jobs(project, new)
    if then is None or now is None:
        return tuple(fields) or ("scenarios",)
    if sorted(map(sorted, then)) == sorted(map(sorted, now)):
        return tuple(fields)
    settings = sorted({name for name, _ in set().union(*then) ^ set().union(*now)})
    return (*fields, *(settings or ["scenarios"]))


def _jobs(project: Project, entry: Entry) -> list[set[tuple[str, str]]] | None:
    if not all(scenario.complete for scenario in entry.scenarios):
        return None
    try:
        return [_facts(point) for point in expand(project, [entry])]
    except TooManyJobsError:
        return None


def _facts(point: Point) -> set[tuple[str, str]]:
    scenario = point.scenario
    facts = {"scenarios": scenario.kind, "name": scenario.name, "after": scenario.after}
    own = {**facts, "gate": scenario.mapping.get("gate"), "time-limit": point.time_limit_minutes}
    return {(name, json.dumps(value, sort_keys=True)) for name, value in (flatten(point.settings) | own).items()}
