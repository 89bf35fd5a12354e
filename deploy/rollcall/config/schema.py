"""Assembles the JSON Schemas of the project's files from schemas/.

Two keywords there are ours, and are gone from what `file_schema` returns. `x-settings` names groups of settings that an
object takes, each of which may also be a list of values: an axis. `x-file` stands for another schema file.
The group `sft` has three more: it takes the settings of `rl` that `x-shared` names, without the nested keys of
`x-without`, and its jobs all have the values of `x-fixed`.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

FILE_KINDS = ("master", "runners", "policy", "changelog")
_SERVING_GROUPS = {
    "fixed-seq-len": ("lengths", "script", "server", "measuring"),
    "agentic-coding": ("traces", "script", "offloading"),
}


@functools.cache
def source(name: str) -> Schema:
    return dict(json.loads((Path(__file__).parent / "schemas" / f"{name}.schema.json").read_bytes()))


@functools.cache
def settings_group(name: str) -> Schema:
    """Returns the schema of a group of settings, each with a single value."""
    if name == "rl":
        return source("rl-settings")
    group = dict(source("settings")["definitions"][name])
    if "x-shared" in group:
        shared = {key: each for key, each in settings_group("rl")["properties"].items() if key in group["x-shared"]}
        own, unwanted = group["properties"], group["x-without"]
        group["properties"] = {key: _without(each, unwanted) | own.get(key, {}) for key, each in shared.items()}
    return group


def _without(node: Any, keys: list[str]) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _without(value, keys) for key, value in node.items() if key not in keys}


def fixed_settings(kind: str) -> dict[str, Any]:
    """Returns the settings of `rl` that make the trainer's code run this kind of scenario. No file gives them."""
    return dict(source("settings")["definitions"].get(kind, {}).get("x-fixed", {}))


@functools.cache
def declared_settings(kind: str, multinode: bool = False) -> dict[str, Schema]:
    """Returns the settings that a job of this kind of scenario has, in their order."""
    groups = {"rl": ["rl"], "sft": ["sft"], "replay": ["replay", "server"]}.get(kind)
    groups = groups or [*_SERVING_GROUPS[kind], "multi-node" if multinode else "single-node", "serving"]
    groups.append("variables")
    return {key: schema for group in groups for key, schema in settings_group(group)["properties"].items()}


@functools.cache
def row_schema(kind: str) -> Schema:
    """Describes one value of each setting that a scenario of this kind, or one of its rows, may give."""
    groups = source("master")["definitions"].get(f"{kind}-row", {}).get("x-settings", ())
    settings = {key: schema for group in groups for key, schema in settings_group(group)["properties"].items()}
    return {"type": "object", "properties": settings}


@functools.cache
def file_schema(kind: str) -> Schema:
    groups: dict[str, Schema] = {}
    schema = dict(_composed(source(kind), groups))
    if groups:
        schema["definitions"] = schema["definitions"] | groups
    return schema


def resolve(schema: Schema, root: Schema) -> Schema:
    """Follows a `$ref`, which is always to a part of the same schema."""
    while "$ref" in schema:
        steps, schema = schema["$ref"].split("/")[1:], root
        for step in steps:
            schema = schema[step]
    return schema


def _composed(node: Any, groups: dict[str, Schema]) -> Any:
    if isinstance(node, list):
        return [_composed(item, groups) for item in node]
    if not isinstance(node, dict):
        return node
    if "x-file" in node:
        return {key: value for key, value in source(node["x-file"]).items() if key != "$schema"}
    result = {key: _composed(value, groups) for key, value in node.items() if key != "x-settings"}
    for name in node.get("x-settings", ()):
        settings = settings_group(name)["properties"]
        if f"{name}-settings" not in groups:
            # A row of an rl scenario may set a part of `data`, so what that needs is judged once the two are merged.
            axes = {key: _axis(value, partial=name in ("rl", "sft", "replay")) for key, value in settings.items()}
            groups[f"{name}-settings"] = {"properties": axes}
        references = {key: {"$ref": f"#/definitions/{name}-settings/properties/{key}"} for key in settings}
        result["properties"] = result.get("properties", {}) | references
    return result


def _axis(setting: Schema, partial: bool) -> Schema:
    notes = {key: setting[key] for key in ("description", "default") if key in setting}
    one = {key: value for key, value in setting.items() if key not in notes and not (partial and key == "required")}
    if "properties" in one:
        one["properties"] = {key: _axis(value, partial) for key, value in one["properties"].items()}
    is_axis: Schema = {"type": "array"}
    if one.get("type") == "array":
        is_axis |= {"minItems": 1, "items": {"type": "array"}}
    return notes | {"if": is_axis, "then": {"minItems": 1, "items": one}, "else": one}
