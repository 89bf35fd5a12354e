"""Defines the base of the classes in settings.py, which give a mapping's keys as typed attributes."""

from __future__ import annotations

import functools
import keyword
from collections.abc import Mapping
from typing import Any, ClassVar


@functools.cache
def attribute_of(key: str) -> str:
    """Spells a setting's key as an attribute: `max-prompt-len` is `max_prompt_len`, and `class` is `class_`."""
    return key.replace("-", "_") + "_" * keyword.iskeyword(key)


class Typed:
    """Wraps a mapping that has passed its schema. A key that it lacks, as an older job's may, has the default."""

    nested: ClassVar[Mapping[str, type[Typed]]] = {}  # the keys that hold a mapping, or a list of them
    named: ClassVar[Mapping[str, type[Typed]]] = {}  # those that hold several, under names of the user's

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self.mapping = mapping
        vars(self).update(zip(map(attribute_of, mapping), mapping.values(), strict=True))
        for key in filter(mapping.__contains__, self.nested):
            kind, value = self.nested[key], mapping[key]
            setattr(self, attribute_of(key), list(map(kind, value)) if isinstance(value, list) else kind(value))
        for key in filter(mapping.__contains__, self.named):
            setattr(self, attribute_of(key), {name: self.named[key](each) for name, each in mapping[key].items()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Typed) and (type(self), self.mapping) == (type(other), other.mapping)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mapping!r})"
