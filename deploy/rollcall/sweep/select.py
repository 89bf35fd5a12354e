"""Picks the points that a command line asks for."""

from __future__ import annotations

import glob
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from rollcall.config.changelog import ChangelogEntry
from rollcall.config.entry import TEXT_FIELDS, Entry
from rollcall.config.problem import listing
from rollcall.config.project import Project
from rollcall.config.scalars import coerce
from rollcall.spec import UserError
from rollcall.spec.typos import did_you_mean
from rollcall.sweep.axes import flatten
from rollcall.sweep.expand import Point, expand
from rollcall.sweep.overrides import read_overrides


@dataclass(frozen=True)
class Selection:
    keys: Sequence[str] = ()  # globs; none selects every entry
    configs: Sequence[str] = ()  # master files, in place of the project's own
    changed: bool = False
    where: Sequence[tuple[str, str]] = ()
    overrides: Sequence[tuple[str, str]] = ()

    def whole_entries(self, keys: Collection[str]) -> Selection | None:
        """Returns a selection of all jobs of these entries, or None if this one has no filter that leaves any out."""
        is_filtered = keys and (self.where or self.changed)
        return replace(self, keys=[*map(glob.escape, keys)], where=(), changed=False) if is_filtered else None


def select(project: Project, selection: Selection, changes: Sequence[ChangelogEntry] = ()) -> list[Point]:
    """Returns the selected points. `changes` are the new changelog entries, which count only with `--changed`."""
    entries = _named(project.entries, selection.keys)
    if selection.changed:
        entries = [entry for entry in entries if any(change.names(entry.key) for change in changes)]
    kinds = {scenario.kind for entry in entries for scenario in entry.scenarios}
    fields, settings = read_overrides(selection.overrides, kinds)
    points = expand(project, [entry.with_fields(fields) for entry in entries], settings)
    if selection.changed:
        points = [p for p in points if any(change.selects(p.entry.key, p.scenario.kind) for change in changes)]
    for name, wanted in selection.where:
        points = _where(points, name, wanted)
    return points


def shown(value: Any) -> str:
    """Shows a value as it would be typed after `name=`."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def having(facts: Sequence[Mapping[str, Any]], name: str, wanted: str, flag: str = "") -> list[int]:
    """Returns the places of the jobs whose setting is one of `wanted`, as typed. It is an error if there are none."""
    if not any(name in known for known in facts):
        names = {key for known in facts for key in known}
        raise UserError(f"{flag}{name}={wanted}: no selected job has a setting `{name}`.{did_you_mean(name, names)}")
    choices = [choice.strip() for choice in wanted.removeprefix("[").removesuffix("]").split(",")]
    kept = [index for index, known in enumerate(facts) if _matches(known.get(name), choices)]
    if not kept:
        values = dict.fromkeys(shown(known[name]) for known in facts if name in known)
        raise UserError(f"{flag}{name}={wanted} matches no job. The values of `{name}` are {listing(values)}.")
    return kept


def _named(entries: list[Entry], patterns: Sequence[str]) -> list[Entry]:
    keys = [entry.key for entry in entries]
    for pattern in patterns:
        if not any(fnmatchcase(key, pattern) for key in keys):
            hint = did_you_mean(pattern, keys) or f" The entries are {listing(keys) or 'none'}."
            raise UserError(f"no entry matches `{pattern}`.{hint}")
    return [entry for entry in entries if not patterns or any(fnmatchcase(entry.key, each) for each in patterns)]


def _where(points: list[Point], name: str, wanted: str) -> list[Point]:
    if not points:
        return []
    kept = [points[index] for index in having([_facts(point) for point in points], name, wanted, "--where ")]
    narrowed = {point.scenario for point in set(points).difference(kept)}
    for point in kept:
        if point.scenario in narrowed:
            point.picked_by += (name,)
    return kept


def _facts(point: Point) -> dict[str, Any]:
    entry, scenario = point.entry, point.scenario
    fields = {name: getattr(entry, name.replace("-", "_")) for name in TEXT_FIELDS}
    sizes = {"gpus": point.gpus, "nodes": point.nodes, "multinode": entry.multinode}
    return fields | sizes | {"scenario": scenario.kind, "name": scenario.name} | flatten(point.settings)


def _matches(value: Any, choices: Iterable[str]) -> bool:
    if isinstance(value, list):
        return any(_matches(item, choices) for item in value)
    if isinstance(value, str):
        return any(fnmatchcase(value, choice) for choice in choices)
    kind = "boolean" if isinstance(value, bool) else "number"
    return value is not None and any(coerce(choice, choice, [kind]) == value for choice in choices)
