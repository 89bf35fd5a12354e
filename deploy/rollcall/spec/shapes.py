"""Checks stored JSON as it is read, so that damage is met there and not in whichever command uses a field later.

A shape is a type, a pattern that a text matches, a range of whole numbers, a list of one shape, a tuple with the shape
of each cell, a function that says yes or no, or a dict of shapes. There a key that ends in `?` may be absent, and keys
that are not listed may hold anything, since other releases have more or fewer. msgspec would do all this, but a job's
image need not have it, and its import would slow `status`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from itertools import repeat
from types import UnionType
from typing import Any

Shape = Any

COUNT = range(2**31)
NUMBER = int | float
NAME = re.compile(r"[\w-]{1,64}", re.ASCII)  # of a job or a batch, which becomes a folder's
_TYPES = (type, UnionType)
_LONGEST_NUMBER = 300  # digits; a float can still hold it


def newer_format(place: object) -> str:
    """Words the refusal of a file whose `version` is above those that this release knows."""
    return f"{place}: its format is newer than this Rollcall. Upgrade it."


def parse_stored(content: bytes | str) -> Any:
    """Parses JSON that Rollcall wrote. Any damage raises a ValueError."""
    try:
        return _DECODER.decode(content.decode("utf-8-sig") if isinstance(content, bytes) else content)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def check_shape(value: Any, shape: Shape) -> None:
    """Raises a ValueError that names the first field at fault."""
    if (path := _misfit(value, shape)) is not None:
        raise ValueError(f"{f'`{path[1:]}`' if path else 'its content'} is missing, or not as Rollcall writes it")


def has_shape(value: Any, shape: Shape) -> bool:
    return _misfit(value, shape) is None


def or_null(shape: Shape) -> Callable[[Any], bool]:
    return lambda value: value is None or has_shape(value, shape)


def by_name(shape: Shape) -> Callable[[Any], bool]:
    """Describes an object with any keys, whose values have this shape."""
    return lambda value: isinstance(value, dict) and _all_fit(value.values(), shape)


def is_time(value: Any) -> bool:
    return isinstance(value, NUMBER) and 0 <= value < 2**35


def _misfit(value: Any, shape: Shape) -> str | None:
    """Returns the path to the part that does not fit, such as `.settings.steps`, or None if all do."""
    kind = type(shape)
    if kind is dict:
        if not isinstance(value, dict):
            return ""
        for key, part in shape.items():
            name = key.removesuffix("?")
            if name not in value:
                if name == key:
                    return f".{name}"
            elif type(part) in _TYPES:  # most fields, so it is spared a call
                if not isinstance(value[name], part):
                    return f".{name}"
            elif (path := _misfit(value[name], part)) is not None:
                return f".{name}{path}"
        return None
    if kind is list:
        fits = isinstance(value, list | tuple) and _all_fit(value, shape[0])
    elif kind is tuple:
        fits = isinstance(value, list | tuple) and len(value) == len(shape) and all(map(has_shape, value, shape))
    elif kind is range:
        fits = type(value) is int and value in shape
    elif kind is re.Pattern:
        fits = isinstance(value, str) and shape.fullmatch(value)
    else:
        fits = isinstance(value, shape) if kind in _TYPES else shape(value)
    return None if fits else ""


def _all_fit(values: Collection[Any], shape: Shape) -> bool:
    """Says whether all values have the shape. It makes no Python call for a plain one, since a ledger has many."""
    if type(shape) is re.Pattern:
        return _all_fit(values, str) and all(map(shape.fullmatch, values))
    return all(map(isinstance if type(shape) in _TYPES else has_shape, values, repeat(shape)))


def _whole_number(digits: str) -> int:
    if len(digits) > _LONGEST_NUMBER:
        raise ValueError(f"a number has {len(digits):,} digits")
    return int(digits)


_DECODER = json.JSONDecoder(parse_int=_whole_number)
