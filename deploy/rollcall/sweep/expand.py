"""Expands entries into points: one for each job, with every setting resolved but no id yet."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollcall.config.entry import INFERENCEX_KINDS, Entry, Scenario
from rollcall.config.problem import Place, Problem
from rollcall.config.project import Project
from rollcall.config.runner import Runner
from rollcall.config.schema import declared_settings
from rollcall.fit.serving_limits import server_ranks
from rollcall.spec.algorithms import ALGORITHMS
from rollcall.sweep import axes
from rollcall.sweep.axes import Settings

MAX_JOBS = 100_000

_ASSUMED_GPUS_PER_NODE = 8  # where runners.yaml does not say
_NOT_SETTINGS = ("name", "after", "gate", "search-space", "conc-list", "conc-start", "conc-end")


class TooManyJobsError(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


@dataclass(eq=False)
class Point:
    entry: Entry
    scenario: Scenario
    row: dict[str, Any]
    row_place: Place
    settings: Settings
    gpus: int
    nodes: int
    time_limit_minutes: int
    picked_by: tuple[str, ...] = ()  # the settings by which `--where` left out others of its scenario

    def place_of(self, *path: str) -> Place:
        """Where the value of a setting is written; the row, if it is a default or comes from `--set`."""
        for container in (self.row, self.scenario.mapping):
            place = _find(self.entry, container, self.settings, path)
            if place:
                return place
        return self.row_place


def expand(project: Project, entries: Iterable[Entry], overrides: Mapping[str, Settings] | None = None) -> list[Point]:
    """`overrides` holds, by kind of scenario, settings that win over those of the file."""
    rows, total = [], 0
    for entry in entries:
        for scenario in entry.scenarios:
            for row, place in scenario.rows:
                given = _given(entry, scenario, row, (overrides or {}).get(scenario.kind, {}))
                total += axes.count(given) * len(_loads(scenario.kind, given))
                if total > MAX_JOBS:
                    message = f"this row brings the sweep to {total:,} jobs; the limit is {MAX_JOBS:,}."
                    raise TooManyJobsError(Problem(place, message, "Shorten its axes: their lengths multiply."))
                rows.append((entry, scenario, row, place, given))
    points = (point for row_parts in rows for point in _points(project, *row_parts))
    return [
        point
        for scenario, its in itertools.groupby(points, lambda point: point.scenario)
        for point in (_in_varied_order(list(its)) if scenario.kind == "replay" else its)
    ]


def _in_varied_order(points: list[Point]) -> Iterator[Point]:
    """Repeat by repeat. Every other one is reversed, which cancels a steady drift, and each two start an arm later."""
    for repeat in sorted({point.settings["repeat"] for point in points}):
        arms = [point for point in points if point.settings["repeat"] == repeat]
        first = repeat // 2 % len(arms)
        yield from (arms[first:] + arms[:first])[:: -1 if repeat % 2 else 1]


def minutes(limit: int | str) -> int:
    """A `time-limit` that has passed the schema, rounded up."""
    text = str(limit)
    if text.isdigit():
        return int(text)
    if text[-1] in "dhm":
        return sum(int(number) * {"d": 1440, "h": 60, "m": 1}[unit] for number, unit in re.findall(r"(\d+)(.)", text))
    days, _, clock = text.rpartition("-")
    hours, whole_minutes, seconds = [*map(int, clock.split(":")), 0, 0][:3]
    return int(days or 0) * 1440 + hours * 60 + whole_minutes + (seconds > 0)


def _given(entry: Entry, scenario: Scenario, row: Settings, override: Settings) -> Settings:
    shared = {key: value for key, value in scenario.sound(scenario.mapping).items() if key not in _NOT_SETTINGS}
    given = axes.merge(shared, scenario.sound(row))
    if isinstance(gate := scenario.mapping.get("gate"), dict) and gate.get("kind") == "kernel":
        given = {"fixed-samples": True} | given
    if scenario.kind in INFERENCEX_KINDS:
        given |= {key: entry.mapping[key] for key in ("router", "kv-p2p-transfer") if key in entry.mapping}
        listed, start, end = given.pop("conc-list", None), given.pop("conc-start", 0), given.pop("conc-end", 0)
        doublings = [start << times for times in range(end.bit_length()) if start << times < end]
        given["conc"] = tuple(listed or (*doublings, end))  # a tuple is no axis: `_loads` decides how it is split
    return axes.merge(given, override) if override else given


def _loads(kind: str, given: Settings) -> list[Settings]:
    """The concurrency of each job of a row. Starting several nodes is slow, so one such job measures them all."""
    if kind not in INFERENCEX_KINDS:
        return [{}]
    if "prefill" not in given:
        return [{"conc": conc} for conc in given["conc"]]
    return [{"conc": list(given["conc"])}] if kind == "fixed-seq-len" else [{"conc": [c]} for c in given["conc"]]


def _points(
    project: Project, entry: Entry, scenario: Scenario, row: Settings, place: Place, given: Settings
) -> Iterator[Point]:
    runner = project.runners.get(entry.runner)
    per_node = project.gpus_per_node.get(entry.runner, _ASSUMED_GPUS_PER_NODE)
    loads = _loads(scenario.kind, given)
    for choice in axes.combinations(given):
        if "algorithm" in choice:
            choice = {**ALGORITHMS[choice["algorithm"]].defaults, **choice}
        settings = axes.with_defaults(choice, declared_settings(scenario.kind, "prefill" in choice))
        if scenario.kind == "rl":
            settings.setdefault("gpus", min(1, per_node))
            settings.setdefault("global-batch-size", settings["prompts-per-step"] * settings["samples-per-prompt"])
            pools = [settings["gpus"]]
        elif scenario.kind == "replay":
            pools = [settings.setdefault("gpus", settings["engines"] * settings["tp"] if per_node else 0)]
        elif "prefill" in settings:
            pools = [settings[pool]["num-worker"] * server_ranks(settings[pool]) for pool in ("prefill", "decode")]
        else:
            pools = [server_ranks(settings) if per_node else 0]
        nodes = sum(math.ceil(gpus / per_node) for gpus in pools) if entry.multinode and per_node else 1
        if entry.multinode and scenario.kind == "rl" and not settings["gpus"]:
            nodes = settings["cpu-ranks"]
        limit = minutes(choice.get("time-limit", (runner or Runner).time_limit_minutes))
        for load in loads:
            yield Point(entry, scenario, row, place, settings | load, sum(pools), max(nodes, 1), limit)


def _find(entry: Entry, container: Settings, settings: Settings, path: tuple[str, ...]) -> Place | None:
    key, rest = path[0], path[1:]
    if key not in container or key not in settings:
        return None
    written = container[key]
    slots: list[tuple[Any, Any]] = (
        [(written, index) for index in range(len(written))] if isinstance(written, list) else []
    )
    for holder, slot in [(container, key), *slots]:
        if rest and isinstance(holder[slot], dict):
            if place := _find(entry, holder[slot], settings[key], rest):
                return place
        elif not rest and holder[slot] == settings[key]:
            return entry.document.value_place(holder, slot)
    return None
