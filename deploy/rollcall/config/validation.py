"""Validates a document against its schema, and explains each failure for the person who wrote the file."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from rollcall.config.document import Document
from rollcall.config.other_names import advice_on, our_name
from rollcall.config.problem import Place, Problem, listing
from rollcall.config.scalars import coerce
from rollcall.config.schema import Schema, file_schema, settings_group
from rollcall.spec.typos import nearest

ValuePath = tuple[Any, ...]

TYPE_NAMES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "null": "empty",
    "number": "a number",
    "object": "a mapping of keys to values",
    "string": "text",
}
_BOUNDS = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "above", "exclusiveMaximum": "below"}
_COMBINATIONS = ("required", "anyOf", "oneOf")
_GENERATES_NOTHING = (
    "which learns the replies in its data by their cross-entropy",
    "Remove it, or move it to an `rl` scenario that starts `from` this one.",
)
_HELD_OUT_LENGTH = "whose held-out rows have the limits of its training", "Move it out of `eval`."
_NOT_FOR_SFT = {
    "global-batch-size": ("whose step is one update", "Give the rows of an update as `prompts-per-step`."),
    "max-prompt-len": _HELD_OUT_LENGTH,
    "max-response-len": _HELD_OUT_LENGTH,
}


def validate(document: Document, kind: str) -> list[tuple[ValuePath, Problem]]:
    """Returns each failure with the path of its value. Scalars such as `"8"` get their schema's type in place."""
    validator = _validator(kind)
    if validator.is_valid(document.value):
        return []
    failures = [_Failure(document, file_schema(kind), error) for error in validator.iter_errors(document.value)]
    if sum(failure.coerce_in_place() for failure in failures):
        failures = [_Failure(document, file_schema(kind), error) for error in validator.iter_errors(document.value)]
    # A misspelt key is also a missing one, and a value of the wrong type fails whatever else is asked of it.
    misspelt = {failure.path: set(failure.near_keys().values()) for failure in failures if failure.near_keys()}
    mistyped = {failure.path for failure in failures if failure.keyword == "type"}
    return [
        found
        for failure in failures
        if not failure.follows_from(misspelt.get(failure.path, set()))
        and (failure.keyword == "type" or failure.path not in mistyped)
        for found in failure.problems()
    ]


@functools.cache
def _validator(kind: str) -> Any:
    return jsonschema_rs.validator_for(file_schema(kind))


def _key(mapping: dict[str, Any], step: str | int) -> str:
    """Finds the mapping's key for a step of the validator's path, which gives a key such as `007` as the number 7."""
    if str(step) in mapping:
        return str(step)
    return next(key for key in mapping if key.removeprefix("+").lstrip("0") == str(step or ""))


class _Failure:
    def __init__(self, document: Document, root: Schema, error: Any) -> None:
        self.document = document
        self.error = error
        *steps, self.keyword = error.schema_path
        self.schema: Any = root
        for step in steps:
            self.schema = self.schema[int(step) if isinstance(self.schema, list) else step]
        self.parent: Any = None
        self.value, path = document.value, []
        for step in error.instance_path:
            path.append(_key(self.value, step) if isinstance(self.value, dict) else step)
            self.parent, self.value = self.value, self.value[path[-1]]
        self.path: ValuePath = tuple(path)

    @property
    def name(self) -> str:
        keys = [step for step in self.path if isinstance(step, str)]
        if not self.path:
            return "the file"
        if isinstance(self.path[-1], str):
            return f"`{keys[-1]}`"
        return f"an item of `{keys[-1]}`" if keys else "an entry"

    @property
    def place(self) -> Place:
        return self.document.value_place(self.parent, self.path[-1]) if self.path else Place(self.document.path)

    @property
    def types(self) -> list[str]:
        wanted = self.schema["type"]
        return [wanted] if isinstance(wanted, str) else list(wanted)

    @property
    def shown(self) -> str:
        if isinstance(self.value, dict | list):
            return "a list" if isinstance(self.value, list) else "a mapping"
        written = self.document.written(self.parent, self.path[-1]) if self.path else str(self.value)
        return f"`{written[:60]}`"

    def coerce_in_place(self) -> bool:
        """Gives a scalar its schema's type, and says whether that was possible."""
        if self.keyword != "type" or not self.path:
            return False
        coerced = coerce(self.value, self.document.written(self.parent, self.path[-1]), self.types)
        if coerced is not None:
            self.parent[self.path[-1]] = coerced
        return coerced is not None

    def unknown_keys(self) -> list[str]:
        return list(self.error.kind.unexpected) if self.keyword == "additionalProperties" else []

    def near_keys(self) -> dict[str, str]:
        unused = [key for key in self.schema.get("properties", ()) if self.unknown_keys() and key not in self.value]
        guesses = {key: our_name(key, unused) or nearest(key.split(":")[0], unused) for key in self.unknown_keys()}
        return {key: near for key, near in guesses.items() if near and not self.is_only_for_rl(key)}

    def is_only_for_rl(self, key: str) -> bool:
        """Says whether an `sft` scenario's unknown key would be known at the same place of an `rl` one."""
        if self.path[1:3] != ("scenarios", "sft"):
            return False
        schema: Any = settings_group("rl")
        for step in (*self.path[4:], key):
            if isinstance(step, str) and step != "search-space":
                schema = schema.get("items", schema)
                schema = schema.get("properties", {}).get(step) or schema.get("additionalProperties") or {}
        return bool(schema)

    def follows_from(self, meant_keys: set[str]) -> bool:
        """Says whether spelling those keys rightly would fix this failure too."""
        return self.keyword in _COMBINATIONS and any(
            f'"{key}"' in (self.error.message if self.keyword == "required" else json.dumps(self.schema[self.keyword]))
            for key in meant_keys
        )

    def problems(self) -> Iterator[tuple[ValuePath, Problem]]:
        if self.keyword != "additionalProperties":
            yield self.path, self.problem()
        near_keys = self.near_keys()
        for key in self.unknown_keys():
            place, near = self.document.key_place(self.value, key), near_keys.get(key)
            if advice := advice_on(key, self.path, near):
                problem = Problem(place, f"unknown key `{key}`.", advice)
            elif ":" in key and self.value[key] is None:
                spaced = key.replace(":", ": ", 1)
                problem = Problem(place, f"`{key}` has no space after its colon.", f"Write `{spaced}`.", spaced)
            elif self.value[key] is None and not key[:1].isalpha():
                problem = Problem(place, f"`{key}` stands where a key belongs.", "Put several values in `[…]`.")
            elif self.is_only_for_rl(key):
                cause, fix = _NOT_FOR_SFT.get(key, _GENERATES_NOTHING)
                problem = Problem(place, f"`{key}` means nothing to an `sft` scenario, {cause}.", fix)
            elif near:
                problem = Problem(place, f"unknown key `{key}`.", f"Did you mean `{near}`?", near)
            else:
                fix = (
                    f"Remove it, or check its indentation. The keys here are {listing(self.schema['properties'], 50)}."
                )
                problem = Problem(place, f"unknown key `{key}`.", fix)
            yield (*self.path, key), problem

    def problem(self) -> Problem:
        keyword, rule = self.keyword, self.schema[self.keyword]
        if "errorMessage" in self.schema and keyword not in ("type", "maximum"):
            message, _, fix = self.schema["errorMessage"].partition(". ")
            return Problem(self.place, f"{message}.", fix)
        if keyword == "required":
            key = self.error.kind.property
            meaning = self.schema.get("properties", {}).get(key, {}).get("description", "")
            return Problem(self.place, f"{self.name} lacks the key `{key}`.", f"Add `{key}`. {meaning}".strip())
        if self.value is None:
            return Problem(
                self.place, f"{self.name} has no value.", "Give it one, indent what belongs to it, or remove it."
            )
        if keyword == "type":
            return self.wrong_type()
        if keyword == "enum":
            near = nearest(str(self.value), map(str, rule))
            fix = f"Did you mean `{near}`?" if near else f"Use one of {listing(rule)}."
            return Problem(self.place, f"{self.name} cannot be {self.shown}.", fix, near)
        if keyword in _BOUNDS:
            message = f"{self.name} is {self.shown}, but must be {_BOUNDS[keyword]} {rule}."
            return Problem(self.place, message, f"Use a value {_BOUNDS[keyword]} {rule}.")
        if keyword == "maxItems":
            message = f"{self.name} has {len(self.value):,} items, but may have at most {rule:,}."
            return Problem(self.place, message, "Shorten the list.")
        if keyword in ("minItems", "minLength", "minProperties"):
            return Problem(self.place, f"{self.name} is empty.", "Fill it in.")
        if keyword == "pattern":
            fix = f"{self.schema.get('description', '')} Use a value that matches `{rule}`."
            return Problem(self.place, f"{self.name} cannot be {self.shown}.", fix.strip())
        return Problem(self.place, f"{self.name} is not valid: {self.error.message[:200]}.", "See `rollcall schema`.")

    def wrong_type(self) -> Problem:
        wanted = " or ".join(TYPE_NAMES[name] for name in self.types if name != "null")
        message = f"{self.name} must be {wanted}, not {self.shown}."
        if "array" in self.types and isinstance(self.value, dict):
            return Problem(self.place, message, "Start each of its items with `- `.")
        if "array" in self.types and self.path:
            listed = f"[{self.document.written(self.parent, self.path[-1])}]"
            return Problem(self.place, message, f"Write `{listed}`.", listed)
        if "string" in self.types and isinstance(self.value, dict):
            return Problem(self.place, message, "Put quotes around text that holds `: `.")
        if "path" in self.schema.get("properties", ()) and isinstance(self.value, str):
            return Problem(self.place, message, f"Write `{{path: {self.value}}}`.")
        return Problem(self.place, message, f"Write {wanted}.")
