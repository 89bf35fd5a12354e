"""Settings whose values may be lists of alternatives: merging, counting and multiplying them out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from rollcall.config.schema import Schema, settings_group, source

Settings = dict[str, Any]


def merge(base: Any, override: Any) -> Any:
    """`override` wins, except that mappings are merged key by key, each alternative of an axis on its own."""
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: merge(base[key], value) if key in base else value for key, value in override.items()}
    if isinstance(base, dict) and isinstance(override, list):
        return [merge(base, choice) for choice in override]
    if isinstance(base, list) and isinstance(override, dict):
        return _distinct([merge(choice, override) for choice in base])
    if isinstance(base, list) and isinstance(override, list) and override and isinstance(override[0], dict):
        return _distinct([merge(one, other) for one in base for other in override])
    return override


def count(value: Any, key: str = "") -> int:
    """How many combinations there are, without making them."""
    if isinstance(value, dict):
        return math.prod(count(item, name) for name, item in value.items() if isinstance(item, dict | list))
    return sum(count(choice, key) for choice in value) if _is_axis(key, value) else 1


def combinations(value: Any, key: str = "") -> list[Any]:
    """The last axis varies fastest."""
    if isinstance(value, dict):
        nested = {name: combinations(item, name) for name, item in value.items() if isinstance(item, dict | list)}
        return [value | dict(zip(nested, choice, strict=True)) for choice in itertools.product(*nested.values())]
    if _is_axis(key, value):
        return [combination for choice in value for combination in combinations(choice, key)]
    return [value]


def with_defaults(settings: Settings, properties: dict[str, Schema]) -> Settings:
    """Those of `settings` that `properties` declares, in their order, with the defaults of the others."""
    filled = {}
    for key, schema in properties.items():
        value: Any = settings.get(key, schema.get("default"))
        if value is None:
            continue
        if "properties" in schema:
            value = with_defaults(value, schema["properties"])
        filled[key] = float(value) if schema.get("type") == "number" else value  # 1 and 1.0 are the same job
    return filled


def flatten(settings: Settings, prefix: str = "") -> Settings:
    """Nested settings under dotted names, such as `rollout.engine`."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def _is_axis(key: str, value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return key not in _list_settings() or (bool(value) and isinstance(value[0], list))


def _distinct(choices: list[Any]) -> list[Any]:
    return list({repr(choice): choice for choice in choices}.values())


@functools.cache
def _list_settings() -> frozenset[str]:
    """The names of the settings whose one value is a list, such as `extra-args`."""

    def names(schema: Schema) -> Iterator[str]:
        for name, setting in schema.get("properties", {}).items():
            yield from [name] if setting.get("type") == "array" else names(setting)

    return frozenset(
        name for group in ("rl", *source("settings")["definitions"]) for name in names(settings_group(group))
    )
