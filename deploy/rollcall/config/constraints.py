"""Checks what the schema cannot say of a master file: conditions that relate one part of it to another."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from rollcall.config.entry import INFERENCEX_KINDS, OLD_SPELLING, Entry, Scenario, mappings_at, only_evaluates
from rollcall.config.problem import Place, Problem
from rollcall.config.schema import Schema, row_schema
from rollcall.spec.settings import DATA_PLACES


def master_problems(entries: list[Entry]) -> Iterator[Problem]:
    """Yields the faults of one master file's entries that its schema cannot express."""
    current = next((entry for entry in entries if "scenarios" in entry.mapping), None)
    for entry in entries:
        if current and OLD_SPELLING in entry.mapping:
            yield Problem(
                entry.document.key_place(entry.mapping, OLD_SPELLING),
                f"`{OLD_SPELLING}` is the older spelling, but this file uses `scenarios`.",
                "Move the list to `scenarios: {fixed-seq-len: ...}`.",
            )
        if entry.mapping.get("disagg") is True and not entry.multinode:
            yield Problem(entry.place_of("disagg"), "`disagg` needs `multinode: true`.", "Set it, or remove `disagg`.")
        yield from _repeated_names(entry)
        for scenario in entry.scenarios:
            for row, place in scenario.rows:
                judge = _serving_row if scenario.kind in INFERENCEX_KINDS else _row_with_data
                yield from judge(entry, scenario, row, place)


def _repeated_names(entry: Entry) -> Iterator[Problem]:
    seen = set()
    for scenario in entry.scenarios:
        if scenario.name in seen:
            place = entry.document.value_place(scenario.mapping, "name")
            yield Problem(place, f"two scenarios of this entry are named `{scenario.name}`.", "Rename one.")
        elif scenario.name:
            seen.add(scenario.name)


def _row_with_data(entry: Entry, scenario: Scenario, row: dict[str, Any], place: Place) -> Iterator[Problem]:
    for setting in (place for place in DATA_PLACES if "*" not in place):  # the schema asks the others for a path
        levels = _levels(scenario, row, setting)
        is_needed = setting == ("data",) and not only_evaluates(scenario, row)
        if (levels or is_needed) and not any(all(map(_names_data, level)) for level in levels):
            fix = "Write `data: {path: FILE}`, with a file of prompts or the name of a Hub data set."
            yield Problem(scenario.place, f"the scenario lacks `{'.'.join(setting)}` with a `path`.", fix)
    for setting, key, meaning in _required_keys(scenario.kind):
        levels = _levels(scenario, row, setting)
        is_given = any(all(key in mapping for mapping in level) for level in levels)
        if levels and not is_given and not scenario.doubts(row, setting[:1]):
            yield Problem(place, f"`{'.'.join(setting)}` lacks the key `{key}`.", f"Add `{key}`. {meaning}")


def _levels(scenario: Scenario, row: dict[str, Any], setting: tuple[str, ...]) -> list[list[dict[str, Any]]]:
    """Finds a nested setting in the row and in its scenario, each of which may give a part of it."""
    return [found for each in map(scenario.sound, (row, scenario.mapping)) if (found := mappings_at(each, setting))]


@functools.cache
def _required_keys(kind: str) -> list[tuple[tuple[str, ...], str, str]]:
    """Lists the keys that the file's schema cannot ask for, since it does not see a row and its scenario merged."""

    def below(schema: Schema, setting: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, str]]:
        for key, inner in schema.get("properties", {}).items():
            if key in schema.get("required", ()) and setting not in DATA_PLACES:
                yield setting, key, inner["description"]
            yield from below(inner, (*setting, key))

    return [*below(row_schema(kind), ())]


def _names_data(source: dict[str, Any]) -> bool:
    return "path" in source or "mix" in source


def _serving_row(entry: Entry, scenario: Scenario, row: dict[str, Any], place: Place) -> Iterator[Problem]:
    document = entry.document
    if row.get("conc-start", 0) > row.get("conc-end", 0):
        message = f"`conc-start` {row['conc-start']} is above `conc-end` {row['conc-end']}."
        yield Problem(document.value_place(row, "conc-start"), message, "Swap them.")
    if ("prefill" in row) != entry.multinode and isinstance(entry.mapping.get("multinode", False), bool):
        wanted = "false" if entry.multinode else "true"
        message = (
            f"the entry has {'single' if entry.multinode else 'multi'}-node rows, which need `multinode: {wanted}`."
        )
        fix = "Change `multinode` or the rows: a multi-node row has `prefill` and `decode`, a single-node row `tp`."
        yield Problem(entry.place_of("multinode"), message, fix)
    for key in ("router", "kv-p2p-transfer"):
        if key in row and key in entry.mapping:
            message = f"`{key}` is set both here and for the whole entry."
            yield Problem(document.key_place(row, key), message, "Keep one of the two.")
    if "prefill" in row and ("hardware" in row["prefill"]) != ("hardware" in row["decode"]):
        yield Problem(place, "only one of `prefill` and `decode` names its `hardware`.", "Name it in both or neither.")
    if row.get("kv-offloading") == "dram" and "dram-utilization" not in scenario.mapping | row:
        message = "the scenario offloads to host memory but lacks `dram-utilization`."
        yield Problem(scenario.place, message, "Add the share to use, such as `dram-utilization: 0.8`.")
