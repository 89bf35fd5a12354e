"""Generates spec/settings.py from the JSON Schemas, so that mypy knows every key and value. Run `make generate`."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcall.config.schema import Schema, declared_settings, fixed_settings, resolve, source
from rollcall.spec.typed import attribute_of

_HEADER = '''"""Typed settings. `make generate` writes this file from config/schemas/, which also explains each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from rollcall.spec.typed import Typed
'''
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_CONC: Schema = {"conc": {"type": ["integer", "array"], "items": {"type": "integer"}}}


def module_text() -> str:
    master = source("master")
    serving = {
        key: schema
        for kind in ("fixed-seq-len", "agentic-coding")
        for multinode in (False, True)
        for key, schema in declared_settings(kind, multinode).items()
    }
    training = copy.deepcopy(declared_settings("rl"))
    _admit(training, fixed_settings("sft"))
    # Expanding a sweep fills in these required keys, which a file may leave out.
    roots = {
        "Rl": {"properties": training, "required": ["data", "gpus", "global-batch-size"]},
        "Replay": {"properties": declared_settings("replay"), "required": ["data", "gpus"]},
        "Serving": {"properties": serving | _CONC, "required": ["conc"]},
        "FixedLengths": {
            "properties": declared_settings("fixed-seq-len") | {"conc": {"type": "integer"}},
            "required": ["isl", "osl", "tp", "conc"],
        },
        "Gate": master["definitions"]["rl"]["properties"]["gate"],
        "Halving": master["definitions"]["rl"]["properties"]["halving"],
        "Runner": source("runner"),
        "Policy": source("policy"),
    }
    definitions = [text for name, schema in roots.items() for text in _class(f"{name}Settings", name, schema)]
    keys = [f"{name}Key = {_literal(list(_keys(roots[name])))}" for name in ("Rl", "Replay", "Serving")]
    keys.append(f"EntryKey = {_literal(list(master['definitions']['entry']['properties']))}")
    keys.append("SettingKey = Literal[RlKey, ReplayKey, ServingKey]")
    places = tuple(dict.fromkeys(place for name in ("Rl", "Replay", "Serving") for place in data_places(roots[name])))
    table = f"DATA_PLACES: tuple[tuple[str, ...], ...] = {places!r}"
    return "\n\n".join([_HEADER, *definitions, *keys, table]) + "\n"


def _admit(properties: dict[str, Schema], values: dict[str, Any]) -> None:
    """Widens the enums by values that a job may have and a file may not."""
    for key, value in values.items():
        if isinstance(value, dict):
            _admit(properties[key]["properties"], value)
        elif "enum" in properties[key]:
            properties[key]["enum"].append(value)


def data_places(schema: Schema, place: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields where the schema has a data source. `*` stands for every item of a list or a mapping."""
    if schema.get("title") == "A data source":
        yield place
    for key, setting in schema.get("properties", {}).items():
        yield from data_places(setting, (*place, key))
    for each in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(each, dict):
            yield from data_places(each, (*place, "*"))


def _class(name: str, prefix: str, schema: Schema) -> Iterator[str]:
    """Yields the definitions that the class needs, and then the class."""
    lines, nested, named = [], [], []
    for key, setting in schema["properties"].items():
        own_name = prefix + key.title().replace("-", "").replace("_", "")
        inner = resolve(setting.get("items", setting), source("master"))
        if "properties" in inner:
            yield from _class(own_name, own_name, inner)
            nested.append(f"{json.dumps(key)}: {own_name}")
        elif "properties" in (each := _each_value(setting)):
            yield from _class(own_name, own_name, each)
            named.append(f"{json.dumps(key)}: {own_name}")
        elif "enum" in inner:
            yield f"{own_name} = {_literal(inner['enum'])}"
        annotation = _annotation(setting, own_name)
        if "default" in setting:
            default = _default(setting, own_name)
            lines.append(f"{attribute_of(key)}: {annotation} = {default}")
        else:
            optional = "" if key in schema.get("required", ()) else " | None = None"
            lines.append(f"{attribute_of(key)}: {annotation}{optional}")
    lines += [f"nested: ClassVar = {{{', '.join(nested)}}}"] if nested else []
    lines += [f"named: ClassVar = {{{', '.join(named)}}}"] if named else []
    yield "\n    ".join([f"class {name}(Typed):", *lines])


def _annotation(schema: Schema, own_name: str) -> str:
    schema = resolve(schema, source("master"))
    if "properties" in schema or "enum" in schema:
        return own_name
    types = schema.get("type", "object")
    return " | ".join(_type(each, schema, own_name) for each in ([types] if isinstance(types, str) else types))


def _type(name: str, schema: Schema, own_name: str) -> str:
    if name == "array":
        return f"Sequence[{_annotation(schema['items'], own_name)}]"
    if "properties" in (each := _each_value(schema)):
        return f"Mapping[str, {own_name}]"
    if "enum" in each:
        return f"Mapping[str, {_literal(each['enum'])}]"
    return _SCALARS.get(name, "Mapping[str, Any]")


def _each_value(schema: Schema) -> Schema:
    """Describes the values of a mapping whose keys are the user's."""
    return each if isinstance(each := schema.get("additionalProperties"), dict) else {}


def _default(schema: Schema, own_name: str) -> str:
    value = schema["default"]
    if "properties" in schema:
        return f"{own_name}({value!r})"
    return repr(tuple(value) if isinstance(value, list) else value)


def _keys(schema: Schema, prefix: str = "") -> Iterator[str]:
    for key, setting in schema.get("properties", {}).items():
        yield prefix + key
        yield from _keys(setting, f"{prefix}{key}.")


def _literal(values: list[str]) -> str:
    return f"Literal[{', '.join(map(json.dumps, values))}]"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "spec/settings.py").write_text(module_text(), encoding="utf-8")
