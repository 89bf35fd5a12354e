"""Holds the entries of a master file. What failed its schema is left out, so that the rest can still be judged."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rollcall.config.document import Document
from rollcall.config.problem import Place
from rollcall.config.schema import settings_group, source
from rollcall.config.validation import ValuePath
from rollcall.spec import TRAINING_KINDS
from rollcall.spec.eval_sets import loss_metric
from rollcall.spec.settings import EntryKey
from rollcall.spec.typos import nearest

TEXT_FIELDS = ("image", "model", "model-prefix", "runner", "precision", "framework")
ENTRY_AXES: tuple[Literal["model", "image"], ...] = ("model", "image")  # the fields that a scenario or row may replace
OLD_SPELLING = "seq-len-configs"
INFERENCEX_KINDS = ("fixed-seq-len", "agentic-coding")  # their rows list concurrencies

# The settings that others are checked against. Where one is misspelt or invalid, its row is judged once that is fixed.
_LAYOUT = {
    *("gpus", "tp", "pp", "ep", "cp", "rollout-tp", "dcp-size", "pcp-size", "prefill", "decode"),
    *("data", "eval", "cpu-ranks", "conc-list", "conc-start", "conc-end", "dram-utilization", "engines"),
}


@dataclass(frozen=True, eq=False)
class Scenario:
    kind: str
    mapping: dict[str, Any]
    place: Place
    rows: list[tuple[dict[str, Any], Place]]
    complete: bool  # False where some of it failed the schema
    faulty_keys: dict[int, frozenset[str]]  # by id() of the scenario's mapping and of each row

    def sound(self, mapping: dict[str, Any]) -> dict[str, Any]:
        """Returns the scenario's mapping, or one of its rows, without the keys that failed the schema."""
        faulty = self.faulty_keys[id(mapping)]
        return {key: value for key, value in mapping.items() if key not in faulty} if faulty else mapping

    def doubts(self, row: dict[str, Any], settings: Collection[str]) -> bool:
        """Says whether one of these settings is misspelt or invalid, so that the row has its default by mistake."""
        return _names_any(self.faulty_keys[id(self.mapping)] | self.faulty_keys[id(row)], settings)

    @property
    def name(self) -> str:
        return _text(self.mapping.get("name"))

    @property
    def is_training(self) -> bool:
        return self.kind in TRAINING_KINDS

    @property
    def halving(self) -> Any:
        """Returns the scenario's halving rule.

        An `sft` scenario has no reward, so its default is the lowest held-out loss.
        """
        rule = self.mapping.get("halving")
        is_by_loss = self.kind == "sft" and isinstance(rule, dict)
        return {"metric": loss_metric(), "best": "lowest", **(rule or {})} if is_by_loss else rule

    @property
    def after(self) -> str | None:
        return _text(self.mapping.get("after")) or None


@dataclass(frozen=True, eq=False)
class Entry:
    key: str
    document: Document
    mapping: dict[str, Any]
    scenarios: list[Scenario]
    # Each is "" where the file has no text for it.
    image: str
    model: str
    model_prefix: str
    runner: str
    precision: str
    framework: str
    places: dict[str, Place] = dataclasses.field(default_factory=dict)  # of the fields that a scenario or row replaced

    @property
    def multinode(self) -> bool:
        return self.mapping.get("multinode") is True

    @property
    def place(self) -> Place:
        return self.document.key_place(self.document.value, self.key)

    def place_of(self, field: EntryKey) -> Place:
        if field in self.places:
            return self.places[field]
        return self.document.value_place(self.mapping, field) if field in self.mapping else self.place

    def with_fields(self, fields: Mapping[Any, str]) -> Entry:
        changes: dict[str, Any] = {name.replace("-", "_"): value for name, value in fields.items()}
        return dataclasses.replace(self, **changes)


def only_evaluates(scenario: Scenario, row: dict[str, Any]) -> bool:
    """Says whether the row, as it is written, has `steps: 0`."""
    return (scenario.sound(scenario.mapping) | scenario.sound(row)).get("steps") in (0, [0])


def mappings_at(value: Any, place: tuple[str, ...]) -> list[dict[str, Any]]:
    """Finds a nested setting as it is written: none if it is not set, and several where an axis is on the way."""
    if isinstance(value, list):
        return [mapping for choice in value for mapping in mappings_at(choice, place)]
    if not place:
        return [value]
    return mappings_at(value[place[0]], place[1:]) if place[0] in value else []


def read_entries(document: Document, faults: list[ValuePath]) -> Iterator[Entry]:
    """Yields a master file's entries. `faults` are the paths of the values that failed the schema."""
    if not isinstance(document.value, dict):
        return
    (holds_anchors,) = map(re.compile, source("master")["patternProperties"])
    known_faults = _Faults(faults)
    for key, mapping in document.value.items():
        if isinstance(mapping, dict) and not holds_anchors.match(key):
            scenarios = list(_scenarios(document, key, known_faults))
            fields: dict[str, Any] = {name.replace("-", "_"): _text(mapping.get(name)) for name in TEXT_FIELDS}
            yield Entry(key, document, mapping, scenarios, **fields)


def _scenarios(document: Document, key: str, faults: _Faults) -> Iterator[Scenario]:
    entry = document.value[key]
    lists: list[tuple[str, ValuePath, Any]] = [("fixed-seq-len", (key, OLD_SPELLING), entry.get(OLD_SPELLING))]
    if isinstance(entry.get("scenarios"), dict):
        lists += [(kind, (key, "scenarios", kind), items) for kind, items in entry["scenarios"].items()]
    for kind, list_path, items in lists:
        if not isinstance(items, list) or list_path in faults.exactly:
            continue
        for number, mapping in enumerate(items):
            if not isinstance(mapping, dict):
                continue
            path, space = (*list_path, number), mapping.get("search-space")
            faulty = {id(mapping): faults.keys_at(path) - {"search-space"}}
            rows = []
            if isinstance(space, list) and faults.leave_layout(path):
                for index, row in enumerate(space):
                    if faults.leave_layout(row_path := (*path, "search-space", index)):
                        rows.append((row, document.key_place(space, index)))
                        faulty[id(row)] = faults.keys_at(row_path)
            complete = path not in faults.below and path not in faults.exactly
            yield Scenario(kind, mapping, document.key_place(items, number), rows, complete, faulty)


class _Faults:
    def __init__(self, paths: list[ValuePath]) -> None:
        self.exactly = set(paths)
        self.below: dict[ValuePath, set[Any]] = {}
        for path in paths:
            for length, step in enumerate(path):
                self.below.setdefault(path[:length], set()).add(step)

    def keys_at(self, path: ValuePath) -> frozenset[str]:
        return frozenset(self.below.get(path, ()))

    def leave_layout(self, path: ValuePath) -> bool:
        """Says whether the mapping at `path` can be judged without its faulty keys, and no finding be their echo."""
        return path not in self.exactly and not _names_any(self.below.get(path, ()), _LAYOUT)


def _names_any(faulty_keys: Iterable[str], settings: Collection[str]) -> bool:
    return any(
        nearest(key.split(":")[0], [*settings_group("rl")["properties"], *_LAYOUT]) in settings for key in faulty_keys
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
