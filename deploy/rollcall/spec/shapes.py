"""Checks stored JSON as it is read, so that damage is met there and not in whichever command uses a field later.

A shape is a type, a pattern that a text matches, a range of whole numbers, a list of one shape, a tuple with the shape
of each cell, a function that says yes or no, or a dict of shapes. There a key that ends in `?` may be absent, and keys
that are not listed may hold anything, since other releases have more or fewer. msgspec would do all this, but a job's
image need not have it, and its import would slow `status`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

Shape = Any

COUNT = range(2**31)
NUMBER = int | float
NAME = re.compile(r"[\w-]{1,64}", re.ASCII)  # of a job or a batch, which becomes a folder's
_LONGEST_NUMBER = 300  # digits; a float can still hold it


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
    return lambda value: isinstance(value, dict) and all(has_shape(each, shape) for each in value.values())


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
            if (path := _misfit(value[name], part) if name in value else "" if name == key else None) is not None:
                return f".{name}{path}"
        return None
    if kind is list:
        fits = isinstance(value, list | tuple) and all(has_shape(item, shape[0]) for item in value)
    elif kind is tuple:
        fits = isinstance(value, list | tuple) and len(value) == len(shape) and all(map(has_shape, value, shape))
    elif kind is range:
        fits = type(value) is int and value in shape
    elif kind is re.Pattern:
        fits = isinstance(value, str) and shape.fullmatch(value)
    else:
        fits = shape(value) if callable(shape) and kind is not type else isinstance(value, shape)
    return None if fits else ""


def _whole_number(digits: str) -> int:
    if len(digits) > _LONGEST_NUMBER:
        raise ValueError(f"a number has {len(digits):,} digits")
    return int(digits)


_DECODER = json.JSONDecoder(parse_int=_whole_number)
