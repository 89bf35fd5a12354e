"""Merges settings and multiplies out their axes. The schema alone says which lists are axes, and what merges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from rollcall.config.schema import Schema

Settings = dict[str, Any]


def merge(base: Any, override: Any, schema: Schema) -> Any:
    """Lays `override` over `base`.

    The schema's mappings merge key by key, and each alternative of an axis on its own.
    """
    if schema.get("type") != "object":
        return override
    if isinstance(base, list):
        others = override if isinstance(override, list) else [override]
        return _distinct([merge(one, other, schema) for one in base for other in others])
    if isinstance(override, list):
        return [merge(base, choice, schema) for choice in override]
    shared = {key: merge(base[key], override[key], _schema_of(key, schema)) for key in override if key in base}
    return base | override | shared


def count(value: Any, schema: Schema) -> int:
    """Counts the combinations without making them."""
    if isinstance(value, dict):
        return math.prod([count(value[key], _schema_of(key, schema)) for key in _containers(value)])
    return sum(count(choice, schema) for choice in value) if _is_axis(value, schema) else 1


def combinations(value: Any, schema: Schema) -> list[Any]:
    """Multiplies the axes out. The last axis varies fastest."""
    if isinstance(value, dict):
        nested = {key: combinations(value[key], _schema_of(key, schema)) for key in _containers(value)}
        if not nested:
            return [dict(value)]
        return [value | dict(zip(nested, choice, strict=True)) for choice in itertools.product(*nested.values())]
    if _is_axis(value, schema):
        return [combination for choice in value for combination in combinations(choice, schema)]
    return [value]


def with_defaults(settings: Settings, properties: dict[str, Schema]) -> Settings:
    """Returns the settings that `properties` declares, in its order, with defaults for those that are not given."""
    filled = {}
    for key, schema in properties.items():
        value: Any = settings.get(key, schema.get("default"))
        if value is None:
            continue
        if "properties" in schema:
            value = with_defaults(value, schema["properties"])
        filled[key] = float(value) if schema.get("type") == "number" else value  # 1 and 1.0 are the same job
    return filled


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Gives nested settings dotted names, such as `rollout.engine`."""
    if not prefix and dict not in map(type, settings.values()):
        return dict(settings)
    flat = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def _is_axis(value: Any, schema: Schema) -> bool:
    """Says whether a value is an axis: a list that is nested deeper than the schema's single value."""
    if not isinstance(value, list):
        return False
    return schema.get("type") != "array" or (bool(value) and _is_axis(value[0], schema["items"]))


def _schema_of(key: str, schema: Schema) -> Schema:
    found = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
    return found if isinstance(found, dict) else {}


def _containers(mapping: Settings) -> list[str]:
    return [key for key, value in mapping.items() if type(value) is dict or type(value) is list]


def _distinct(choices: list[Any]) -> list[Any]:
    return list({repr(choice): choice for choice in choices}.values())
