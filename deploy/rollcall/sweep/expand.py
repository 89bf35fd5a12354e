"""Expands entries into points: one for each job, with every setting resolved but no id yet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollcall.config.entry import ENTRY_AXES, INFERENCEX_KINDS, Entry, Scenario, only_evaluates
from rollcall.config.problem import Place, Problem
from rollcall.config.project import Project
from rollcall.config.runner import Runner
from rollcall.config.schema import declared_settings, fixed_settings, row_schema
from rollcall.fit.serving_limits import pool_sizes, server_ranks
from rollcall.spec import TRAINING_KINDS, UserError
from rollcall.spec.algorithms import defaults_for
from rollcall.spec.lookup import Keys, setting_of
from rollcall.spec.settings import GateKind, ReplaySettings, RlSettings, ServingSettings, SettingKey
from rollcall.sweep import axes
from rollcall.sweep.axes import Settings
from rollcall.sweep.inferencex import with_script

MAX_JOBS = 100_000

_ASSUMED_GPUS_PER_NODE = 8  # where runners.yaml does not say
_KERNEL_GATE: GateKind = "kernel"
_NOT_SETTINGS = ("name", "after", "gate", "halving", "search-space", "conc-list", "conc-start", "conc-end")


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
    of_entry: Sequence[Point] = dataclasses.field(default=(), repr=False)  # all of its entry's, selected or not

    @functools.cached_property
    def rl(self) -> RlSettings:
        return RlSettings(self.settings)

    @functools.cached_property
    def replay(self) -> ReplaySettings:
        return ReplaySettings(self.settings)

    @functools.cached_property
    def serving(self) -> ServingSettings:
        return ServingSettings(self.settings)

    def setting(self, name: SettingKey) -> Any:
        """Reads a setting of a job of any kind. It is None where the job lacks it."""
        return setting_of(self.settings, name)

    def place_of(self, name: SettingKey) -> Place:
        """Finds where a setting's value is written. A default, or a value from `--set`, has the row's place."""
        return self.place_at(tuple(name.split(".")))

    def place_of_data(self, source: Keys) -> Place:
        """Finds where the path of one of the job's data sources is written."""
        return self.place_at((*source, "path"))

    def place_at(self, path: Keys) -> Place:
        for container in (self.row, self.scenario.mapping):
            place = _find(self.entry, container, self.settings, path)
            if place:
                return place
        return self.row_place


def expand(project: Project, entries: Iterable[Entry], overrides: Mapping[str, Settings] | None = None) -> list[Point]:
    """Expands entries into one point for each job.

    `overrides` holds, by kind of scenario, settings that win over those of the file.
    """
    rows, total = [], 0
    for entry in entries:
        for scenario in entry.scenarios:
            for row, place in scenario.rows:
                given = _given(entry, scenario, row, (overrides or {}).get(scenario.kind, {}))
                total += axes.count(given, row_schema(scenario.kind)) * len(_loads(scenario.kind, given))
                if total > MAX_JOBS:
                    message = f"this row brings the sweep to {total:,} jobs; the limit is {MAX_JOBS:,}."
                    raise TooManyJobsError(Problem(place, message, "Shorten its axes: their lengths multiply."))
                rows.append((entry, scenario, row, place, given))
    variants: dict[object, Entry] = {}
    points = (_with_own_entry(point, variants) for row_parts in rows for point in _points(project, *row_parts))
    ordered = [
        point
        for scenario, its in itertools.groupby(points, lambda point: point.scenario)
        for point in (_in_varied_order(list(its)) if scenario.kind == "replay" else its)
    ]
    by_key: dict[str, list[Point]] = {}
    for point in ordered:
        point.of_entry = its_entry = by_key.setdefault(point.entry.key, [])
        its_entry.append(point)
    return ordered


def with_variants(project: Project) -> list[Entry]:
    """Returns the project's entries, and each again for every `model` and `image` that its scenarios put in."""
    found = list(project.entries)
    for entry in project.entries:
        written = (each for s in entry.scenarios for each in (s.mapping, *(row for row, _ in s.rows)))
        if any(name in mapping for mapping in written for name in ENTRY_AXES):
            with contextlib.suppress(TooManyJobsError):  # the schema rule reports it
                found += [point.entry for point in expand(project, [entry])]
    return list(dict.fromkeys(found))


def _with_own_entry(point: Point, variants: dict[object, Entry]) -> Point:
    """Gives a point with a `model` or `image` of its own an entry that has it, so that all code reads the entry's."""
    entry = point.entry
    own = {name: value for name in ENTRY_AXES if (value := point.setting(name)) and value != getattr(entry, name)}
    if own:
        places: dict[str, Place] = {name: point.place_of(name) for name in own}
        key = entry, *own.items(), *places.values()
        if key not in variants:
            variants[key] = dataclasses.replace(entry, places=places).with_fields(own)
        point.entry = variants[key]
    return point


def _in_varied_order(points: list[Point]) -> Iterator[Point]:
    """Orders jobs by repeat. Every other repeat is reversed, to cancel drift, and each two start an arm later."""
    for repeat in sorted({point.replay.repeat for point in points}):
        arms = [point for point in points if point.replay.repeat == repeat]
        first = repeat // 2 % len(arms)
        yield from (arms[first:] + arms[:first])[:: -1 if repeat % 2 else 1]


def minutes(limit: int | str) -> int:
    """Converts a valid `time-limit` to minutes, rounding up."""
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
    given = axes.merge(shared, scenario.sound(row), row_schema(scenario.kind))
    if isinstance(gate := scenario.mapping.get("gate"), dict) and gate.get("kind") == _KERNEL_GATE:
        given = {"fixed-samples": True} | given
    if scenario.kind in INFERENCEX_KINDS:
        given |= {key: entry.mapping[key] for key in ("router", "kv-p2p-transfer") if key in entry.mapping}
        listed, start, end = given.pop("conc-list", None), given.pop("conc-start", 0), given.pop("conc-end", 0)
        doublings = [start << times for times in range(end.bit_length()) if start << times < end]
        given["conc"] = tuple(listed or (*doublings, end))  # a tuple is no axis: `_loads` decides how it is split
    return axes.merge(given, override, row_schema(scenario.kind)) if override else given


def _loads(kind: str, given: Settings) -> list[Settings]:
    """Gives each job of a row its concurrency. Starting several nodes is slow, so one such job measures all."""
    if kind not in INFERENCEX_KINDS:
        return [{}]
    if not setting_of(given, "prefill"):
        return [{"conc": conc} for conc in given["conc"]]
    return [{"conc": list(given["conc"])}] if kind == "fixed-seq-len" else [{"conc": [c]} for c in given["conc"]]


def _points(
    project: Project, entry: Entry, scenario: Scenario, row: Settings, place: Place, given: Settings
) -> Iterator[Point]:
    runner = project.runners.get(entry.runner)
    per_node = project.gpus_per_node.get(entry.runner, _ASSUMED_GPUS_PER_NODE)
    loads = _loads(scenario.kind, given)
    for choice in axes.combinations(given, row_schema(scenario.kind)):
        if setting_of(choice, "algorithm"):
            choice = defaults_for(choice) | choice
        if setting_of(choice, "steps") == 0:
            choice = {"data": {}, **choice}  # it needs none
        elif only_evaluates(scenario, row) and not (setting_of(choice, "data.path") or setting_of(choice, "data.mix")):
            raise UserError(
                f"{scenario.place}: with --set, this scenario trains, and it has no `data`. Set `data.path`."
            )
        settings = axes.with_defaults(choice, declared_settings(scenario.kind, bool(setting_of(choice, "prefill"))))
        settings |= fixed_settings(scenario.kind)
        if setting_of(choice, "epochs") and setting_of(choice, "steps") is None:
            del settings["steps"]  # the job works them out from its data
        if setting_of(choice, "rewards") and not setting_of(choice, "reward"):
            del settings["reward"]  # so that a job has both only if both were written
        if scenario.kind in INFERENCEX_KINDS:
            settings = with_script(project, entry, scenario.kind, settings)
        pools = _fill_in_sizes(scenario.kind, settings, per_node)
        nodes = sum(math.ceil(gpus / per_node) for gpus in pools) if entry.multinode and per_node else 1
        if entry.multinode and scenario.is_training and not any(pools):
            nodes = RlSettings(settings).cpu_ranks
        limit = minutes(choice.get("time-limit", (runner or Runner).time_limit_minutes))
        for load in loads:
            yield Point(entry, scenario, row, place, settings | load, sum(pools), max(nodes, 1), limit)


def _fill_in_sizes(kind: str, settings: Settings, per_node: int) -> list[int]:
    """Adds the defaults that follow from other settings, and returns the GPUs of each pool of the job."""
    if kind in INFERENCEX_KINDS:
        serving = ServingSettings(settings)
        return pool_sizes(serving) or [server_ranks(serving) if per_node else 0]
    derived: dict[SettingKey, int]
    if kind in TRAINING_KINDS:
        rl = RlSettings(settings)
        derived = {"gpus": min(1, per_node), "global-batch-size": rl.prompts_per_step * rl.samples_per_prompt}
    else:
        replay = ReplaySettings(settings)
        derived = {"gpus": replay.engines * replay.tp if per_node else 0}
    for name, value in derived.items():
        settings.setdefault(name, value)
    return [setting_of(settings, "gpus")]


def _find(entry: Entry, container: Any, settings: Any, path: tuple[str, ...]) -> Place | None:
    key, rest = path[0], path[1:]
    if isinstance(container, list):  # a mix, in which the key is an item's number
        is_chosen = container == settings and bool(rest)
        return _find(entry, container[int(key)], settings[int(key)], rest) if is_chosen else None
    if key not in container or key not in settings:
        return None
    written = container[key]
    slots: list[tuple[Any, Any]] = (
        [(written, index) for index in range(len(written))] if isinstance(written, list) else []
    )
    for holder, slot in [(container, key), *slots]:
        if rest and isinstance(holder[slot], type(settings[key])):
            if place := _find(entry, holder[slot], settings[key], rest):
                return place
        elif not rest and holder[slot] == settings[key]:
            return entry.document.value_place(holder, slot)
    return None
