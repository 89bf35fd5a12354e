"""Derives the JSON Schemas for editors, which read YAML 1.2 and know nothing of `coerce`.

They take `no` and `1_000` for text and `name: 2024` for a number. So each scalar's schema is widened to what `check`
accepts, and an editor marks nothing that passes.
"""

from __future__ import annotations

import re
from typing import Any

from rollcall.config.scalars import spellings
from rollcall.config.schema import Schema, file_schema
from rollcall.config.validation import TYPE_NAMES

_VALUES = ("default", "examples", "const", "enum")  # what they hold is no schema
_CONDITIONS = ("if", "not")


def editor_schema(kind: str) -> Schema:
    return dict(_widened(file_schema(kind)))


def _widened(node: Any) -> Any:
    if isinstance(node, list):
        return [*map(_widened, node)]
    if not isinstance(node, dict):
        return node
    schema = {key: value if key in (*_VALUES, *_CONDITIONS) else _widened(value) for key, value in node.items()}
    if not isinstance(stated := schema.get("type"), str | list):
        return schema
    types = [stated] if isinstance(stated, str) else stated
    other_text = "|".join(spellings(types))
    if "string" in types:
        schema["type"] = list(dict.fromkeys([*types, "number", "boolean"])) if _takes_any(schema, types) else stated
        if other_text and "pattern" in schema:
            schema["pattern"] = f"{schema['pattern']}|^({other_text})$"
    elif other_text:
        message = f"Must be {' or '.join(TYPE_NAMES[name] for name in types)}."
        schema |= {"type": [*types, "string"], "pattern": f"^({other_text})$", "patternErrorMessage": message}
    return schema


def _takes_any(schema: Schema, types: list[str]) -> bool:
    """Says whether a schema may take any scalar. With a pattern, it may only if that matches a number's digits."""
    return "pattern" not in schema or (types == ["string"] and bool(re.search(schema["pattern"], "2024" * 10)))
