"""Builds a Document from libyaml's events.

PyYAML's own loader is several times slower, forgets places, keeps the last of two equal keys without a word, and has
no limit on nesting or on what aliases expand to.
"""

from __future__ import annotations

import re
from typing import Any

import yaml

from rollcall.config.document import Document, Marks
from rollcall.config.misreadings import misreadings
from rollcall.config.problem import Place, Problem
from rollcall.config.scalars import plain_value
from rollcall.config.surrogates import events_of
from rollcall.config.syntax import MAX_DEPTH, TOO_DEEP, conflict_markers, explain_syntax_error, undecodable
from rollcall.config.tree import MAX_FILE_BYTES
from rollcall.spec.text import decode
from rollcall.spec.typos import did_you_mean

MAX_ALIASED_VALUES = 250_000  # a long text counts once more for each 100 characters

_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")


class _RefusedError(Exception):
    """Reading cannot go on; the argument is the Problem."""


def read_document(path: str, content: bytes) -> Document:
    """Parses a YAML file. It never raises: what is wrong with the file is in the document's `problems`."""
    if len(content) > MAX_FILE_BYTES:
        message = f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB."
        return Document(path, problems=[Problem(Place(path), message, "Split it into several files.")], readable=False)
    document = Document(path, decode(content))
    faults = conflict_markers(document) or undecodable(document)
    try:
        if not faults:
            document.value = _Reader(document).read()
            document.problems += misreadings(document)
    except yaml.YAMLError as error:
        faults = explain_syntax_error(document, error)
    except _RefusedError as error:
        faults = [error.args[0]]
    document.problems += faults
    document.readable = not faults
    return document


class _Reader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.next_event = events_of(document.text)
        self.scalars: dict[str, Any] = {}
        self.anchors: dict[str, tuple[Any, Any, int, int]] = {}  # value, first event, values and depth expanded
        self.aliased_values = 0
        self.deepest = 0

    def read(self) -> Any:
        value = None
        while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                body, _ = self.node(self.next_event(), 0)
                if body is not None and value is not None:
                    raise self.refusal(event, "a second YAML document starts here.", "Remove this `---` line.")
                value = value if body is None else body
        return value

    def node(self, event: Any, depth: int) -> tuple[Any, Any]:
        """Returns the value that starts with `event`, and the event that says where it is written."""
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self.alias(event, depth)
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            self.report(event, f"the tag `{event.tag}` is not supported.", "Remove it, or quote the value.")
        if not event.anchor and kind is not yaml.ScalarEvent and depth < MAX_DEPTH:  # only an anchor needs its size
            self.deepest = max(self.deepest, depth)
            return (self.mapping if kind is yaml.MappingStartEvent else self.sequence)(depth + 1)[0], event
        aliased_before, deepest_before = self.aliased_values, self.deepest
        containers_before, self.deepest = len(self.document.containers), depth
        if kind is yaml.ScalarEvent:
            value, last = self.scalar(event), event
        elif depth >= MAX_DEPTH:
            raise self.too_deep(event)
        else:
            value, last = self.mapping(depth + 1) if kind is yaml.MappingStartEvent else self.sequence(depth + 1)
        if event.anchor:
            own = 1 + sum(map(len, self.document.containers[containers_before:]))
            size = own + (last.end_mark.index - event.start_mark.index) // 100 + self.aliased_values - aliased_before
            self.anchors[event.anchor] = value, event, size, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return value, event

    def scalar(self, event: Any) -> Any:
        text = event.value
        if "\0" in text:
            fix = "Remove it. Use single quotes around a value with backslashes."
            raise self.refusal(event, "this text holds U+0000, which no path, argument or variable can.", fix)
        if event.style or (event.tag and event.tag.endswith(":str")):
            return text
        if text not in self.scalars:
            self.scalars[text] = plain_value(text)
        return self.scalars[text]

    def alias(self, event: Any, depth: int) -> tuple[Any, Any]:
        if event.anchor not in self.anchors:
            fix = "Define the anchor above, outside what it names; quote a value that starts with `*`."
            message = f"`*{event.anchor}` names no anchor above it.{did_you_mean(event.anchor, self.anchors)}"
            raise self.refusal(event, message, fix)
        value, origin, size, height = self.anchors[event.anchor]
        self.aliased_values += size
        self.deepest = max(self.deepest, depth + height)
        if self.aliased_values > MAX_ALIASED_VALUES:
            message = f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values."
            raise self.refusal(event, message, "Use fewer aliases inside anchors, or split the file.")
        if self.deepest > MAX_DEPTH:
            raise self.too_deep(event)
        return value, origin if type(origin) is yaml.ScalarEvent else event

    def sequence(self, depth: int) -> tuple[list[Any], Any]:
        items: list[Any] = []
        marks = self.marks_of(items)
        while (kind := type(event := self.next_event())) is not yaml.SequenceEndEvent:
            is_plain = kind is yaml.ScalarEvent and not (event.anchor or event.tag)
            value, origin = (self.scalar(event), event) if is_plain else self.node(event, depth)
            marks[len(items)] = event.start_mark, origin.start_mark, origin.end_mark, getattr(origin, "value", "")
            items.append(value)
        if items and depth > self.deepest:
            self.deepest = depth
        return items, event

    def mapping(self, depth: int) -> tuple[dict[str, Any], Any]:
        mapping: dict[str, Any] = {}
        marks = self.marks_of(mapping)
        merged: list[Any] = []
        next_event, scalar_event, end_event = self.next_event, yaml.ScalarEvent, yaml.MappingEndEvent
        while type(key_event := next_event()) is not end_event:
            key = key_event.value if type(key_event) is scalar_event and not key_event.anchor else self.key(key_event)
            event = next_event()
            if type(event) is scalar_event and not (event.anchor or event.tag):  # most of a file, so kept short
                value, written = self.scalar(event), event.value
            else:
                value, event = self.node(event, depth)
                written = getattr(event, "value", "")
            if key == "<<":
                merged += self.merge_sources(key_event, value)
            elif not key:  # the schema's validator would leave it out of the path to a fault
                self.report(key_event, "this key is empty.", "Give it a name, or remove it with its value.")
            elif key in mapping:
                message = f"duplicate key `{key}`: it is already set on line {marks[key][0].line + 1}."
                self.report(key_event, message, "Remove or rename one of the two.")
            else:
                mapping[key] = value
                marks[key] = key_event.start_mark, event.start_mark, event.end_mark, written
        for source in merged:
            for key, value in source.items():
                if key not in mapping:
                    mapping[key], marks[key] = value, self.document.marks[id(source)][key]
        return mapping, key_event

    def key(self, event: Any) -> str:
        if type(event) in (yaml.ScalarEvent, yaml.AliasEvent):
            _, origin = self.node(event, 0)
            if type(origin) is yaml.ScalarEvent:
                return str(origin.value)
        raise self.refusal(event, "a list or mapping stands where a key belongs.", "Quote a value like `{{ name }}`.")

    def merge_sources(self, key_event: Any, value: Any) -> list[Any]:
        sources = value if isinstance(value, list) else [value]
        if all(isinstance(source, dict) for source in sources):
            return sources
        self.report(key_event, "`<<` merges only mappings.", "Give it an alias of one, as in `<<: *defaults`.")
        return []

    def marks_of(self, container: Any) -> dict[Any, Marks]:
        self.document.containers.append(container)
        return self.document.marks.setdefault(id(container), {})

    def problem(self, event: Any, message: str, fix: str) -> Problem:
        start, end = event.start_mark, event.end_mark
        end_column = end.column + 1 if end.line == start.line else None
        return Problem(Place(self.document.path, start.line + 1, start.column + 1, end_column), message, fix)

    def report(self, event: Any, message: str, fix: str) -> None:
        self.document.problems.append(self.problem(event, message, fix))

    def refusal(self, event: Any, message: str, fix: str) -> _RefusedError:
        return _RefusedError(self.problem(event, message, fix))

    def too_deep(self, event: Any) -> _RefusedError:
        return self.refusal(event, *TOO_DEEP)
