"""Writes the config reference as Markdown, from the schemas."""

from __future__ import annotations

import json
from collections.abc import Iterator

from rollcall.config.schema import Schema, settings_group, source

_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
_HEADER = """# Config reference

Every key of every file. [config.md](config.md) explains how they work together. This page is the output of
`rollcall schema --markdown`: to change it, edit the schemas in `deploy/rollcall/config/schemas/`."""


def reference() -> str:
    master = source("master")["definitions"]
    groups = {name: _own_part(name) for name in source("settings")["definitions"]}
    sections = [
        ("An entry of a master file", master["entry"]),
        ("An `rl` scenario", master["rl"]),
        ("An item of `gate.require`", master["requirement"]),
        ("Settings of an `rl` scenario", settings_group("rl")),
        ("A `replay` scenario", master["replay"]),
        ("A serving scenario: `fixed-seq-len` or `agentic-coding`", master["agentic-coding"]),
        ("Concurrency of a serving row", master["fixed-seq-len-row"]),
        *((f"Settings of {group['title'][0].lower()}{group['title'][1:]}", group) for group in groups.values()),
        ("`runners.yaml`", source("runners")),
        ("A runner", source("runner")),
        ("`policy.yaml`", source("policy")),
        ("An entry of `perf-changelog.yaml`", source("changelog")["items"]),
    ]
    return "\n\n".join([_HEADER, *(_section(title, schema) for title, schema in sections)])


def _own_part(name: str) -> Schema:
    """Returns a group's schema without the settings that it shares unchanged with `rl`."""
    written, whole = source("settings")["definitions"][name], settings_group(name)
    if "x-shared" not in written:
        return whole
    shared, left_out = (", ".join(f"`{key}`" for key in keys) for keys in (whole["properties"], written["x-without"]))
    text = f"{written['description']} It takes {shared}. Inside them it takes no {left_out}. These differ:"
    return whole | {"description": text, "properties": {key: whole["properties"][key] for key in written["properties"]}}


def _section(title: str, schema: Schema) -> str:
    table = "\n".join(["| key | value | default | meaning |", "|---|---|---|---|", *_rows(schema)])
    return "\n\n".join(filter(None, [f"## {title}", schema.get("description"), table]))


def _rows(schema: Schema, prefix: str = "") -> Iterator[str]:
    for key, setting in schema.get("properties", {}).items():
        default = "required" if key in schema.get("required", ()) else ""
        if setting.get("default") not in (None, [], {}):
            default = f"`{json.dumps(setting['default']).strip(chr(34))}`"
        meaning = setting.get("description", "").replace("|", "\\|")
        yield f"| `{prefix}{key}` | {_value(setting)} | {default} | {meaning} |"
        yield from _rows(setting, f"{prefix}{key}.")
        yield from _rows(setting.get("items", {}), f"{prefix}{key}[].")
        if isinstance(each := setting.get("additionalProperties"), dict):
            yield from _rows(each, f"{prefix}{key}.NAME.")


def _value(setting: Schema) -> str:
    if "enum" in setting:
        return ", ".join(f"`{choice}`" for choice in setting["enum"])
    types = setting.get("type", "object")
    names = {"array": "list", "object": "mapping", "string": "text"}
    text = " or ".join(names.get(name, name) for name in ([types] if isinstance(types, str) else types))
    bounds = [f"{sign} {setting[key]:,}" for key, sign in _SIGNS.items() if key in setting]
    if "maxItems" in setting:
        each = setting["items"]
        bounds += [f"of at most {setting['maxItems']:,}", *([f"each {_value(each)}"] if "maximum" in each else [])]
    return f"{text} {', '.join(bounds)}".strip()
