"""The entries of a master file. What failed its schema is left out, so that the rest can still be judged."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollcall.config.document import Document
from rollcall.config.problem import Place
from rollcall.config.schema import source
from rollcall.config.validation import ValuePath

TEXT_FIELDS = ("image", "model", "model-prefix", "runner", "precision", "framework")
OLD_SPELLING = "seq-len-configs"


@dataclass(frozen=True, eq=False)
class Scenario:
    kind: str
    mapping: dict[str, Any]
    place: Place
    rows: list[tuple[dict[str, Any], Place]]
    complete: bool  # False where some of it failed the schema

    @property
    def name(self) -> str:
        return _text(self.mapping.get("name"))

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

    @property
    def multinode(self) -> bool:
        return self.mapping.get("multinode") is True

    @property
    def place(self) -> Place:
        return self.document.key_place(self.document.value, self.key)

    def place_of(self, field: str) -> Place:
        return self.document.value_place(self.mapping, field) if field in self.mapping else self.place

    def with_fields(self, fields: dict[str, str]) -> Entry:
        changes: dict[str, Any] = {name.replace("-", "_"): value for name, value in fields.items()}
        return dataclasses.replace(self, **changes)


def read_entries(document: Document, faults: list[ValuePath]) -> Iterator[Entry]:
    """`faults` are the paths of the values that failed the schema."""
    if not isinstance(document.value, dict):
        return
    (holds_anchors,) = map(re.compile, source("master")["patternProperties"])
    tainted = {fault[:length] for fault in faults for length in range(len(fault) + 1)}
    for key, mapping in document.value.items():
        if isinstance(mapping, dict) and not holds_anchors.match(key):
            scenarios = list(_scenarios(document, key, tainted, set(faults)))
            yield Entry(key, document, mapping, scenarios, *(_text(mapping.get(name)) for name in TEXT_FIELDS))


def _scenarios(document: Document, key: str, tainted: set[ValuePath], faults: set[ValuePath]) -> Iterator[Scenario]:
    entry = document.value[key]
    lists: list[tuple[str, ValuePath, Any]] = [("fixed-seq-len", (key, OLD_SPELLING), entry.get(OLD_SPELLING))]
    if isinstance(entry.get("scenarios"), dict):
        lists += [(kind, (key, "scenarios", kind), items) for kind, items in entry["scenarios"].items()]
    for kind, list_path, items in lists:
        if not isinstance(items, list) or list_path in faults:
            continue
        for number, mapping in enumerate(items):
            if not isinstance(mapping, dict):
                continue
            path = (*list_path, number)
            space = mapping.get("search-space")
            own_fault = path in faults or any((*path, name) in tainted for name in mapping if name != "search-space")
            rows = [
                (row, document.key_place(space, index))
                for index, row in enumerate(space if isinstance(space, list) and not own_fault else ())
                if (*path, "search-space", index) not in tainted
            ]
            yield Scenario(kind, mapping, document.key_place(items, number), rows, complete=path not in tainted)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
