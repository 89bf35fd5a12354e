"""Encodes the values that ranks exchange as JSON. Unlike a pickle, reading one runs no code of the sender's choice.

Whatever JSON lacks is an object {"$": kind, "v": contents}.
"""

from __future__ import annotations

import array
import dataclasses
import datetime
import enum
import importlib
import json
import traceback
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy
import torch

# Dataclasses, named tuples and enums may come from these packages only.
_PACKAGES = (
    "rollcall_runner.",
    "megatron.core.dist_checkpointing.",
    "torch.distributed.checkpoint.",
    "vllm.distributed.",
)
_PLAIN = frozenset({type(None), bool, int, float, str})
_WORTH_PACKING = 16
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def encode(value: Any) -> bytes:
    return json.dumps(_Writer().write(value), separators=(",", ":"), check_circular=False).encode()


def decode(data: bytes) -> Any:
    instances: list[Any] = []

    def read(found: dict[str, Any]) -> Any:
        if "$" not in found:
            return found
        kind, contents = found["$"], found["v"]
        if kind == "again":
            return instances[contents]
        if kind == "dataclass":
            instances.append(_instance(*contents))
            return instances[-1]
        return _READERS[kind](contents)

    return json.loads(data, object_hook=read)


class _Writer:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # of the dataclasses so far: a group's samples share one prompt

    def write(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is list:
            return self._list(value)
        if isinstance(value, dict) and "$" not in value and all(type(key) is str for key in value):
            return {key: self.write(item) for key, item in value.items()}
        kind, contents = self._described(value)
        return {"$": kind, "v": contents}

    def _list(self, items: list[Any]) -> Any:
        """Encodes a list, with numbers as bytes.

        They are most of a rollout, and digits would take ten times as long.
        """
        types = set(map(type, items))
        if len(items) >= _WORTH_PACKING and types in ({int}, {float}):
            try:
                packed = array.array("d" if float in types else "i", items)
            except OverflowError:
                return items
            return {"$": "numbers", "v": [packed.typecode, b64encode(packed).decode()]}
        return items if types <= _PLAIN else [self.write(item) for item in items]

    def _described(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if f"{kind.__module__}.".startswith(_PACKAGES):
            name = f"{kind.__module__}:{kind.__qualname__}"
            if id(value) in self._numbers:
                return "again", self._numbers[id(value)]
            if dataclasses.is_dataclass(kind):
                fields = [self.write(getattr(value, field.name)) for field in dataclasses.fields(kind)]
                self._numbers[id(value)] = len(self._numbers)
                return "dataclass", [name, fields]
            if isinstance(value, enum.Enum):
                return "enum", [name, value.name]
            if isinstance(value, tuple):
                return "named tuple", [name, self._list(list(value))]
            if kind.__name__ == "CheckpointException":
                return "checkpoint error", self._list(list(value.args))
        if isinstance(value, dict):
            return "dict", [[self.write(key), self.write(item)] for key, item in value.items()]
        for collection in (torch.Size, tuple, set, frozenset):
            if isinstance(value, collection):
                return collection.__name__, self._list(list(value))
        return _leaf(value)


def _leaf(value: Any) -> tuple[str, Any]:
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        return "tensor", [str(value.dtype), list(value.shape), b64encode(data.data).decode()]
    if isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
        return "numpy", [value.dtype.str, value.shape, b64encode(value.tobytes()).decode()]
    if isinstance(value, bytes | bytearray):
        return "bytes", b64encode(value).decode()
    if type(value).__module__.startswith("pandas") and isinstance(value, datetime.datetime | datetime.timedelta):
        return "pandas", [isinstance(value, datetime.datetime), str(value)]  # Parquet's nanoseconds
    if isinstance(value, datetime.datetime | datetime.date | datetime.time):
        return type(value).__name__, value.isoformat()
    if isinstance(value, datetime.timedelta):
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if isinstance(value, slice | range):
        return type(value).__name__, [value.start, value.stop, value.step]
    for kind in (Path, Decimal, uuid.UUID, str, *_CONSTANTS):
        if isinstance(value, kind):
            return kind.__name__, str(value)
    if isinstance(value, BaseException):  # torch's checkpoints tell every rank of one rank's failure, with its stack
        return "error", f"{type(value).__name__}: {value}"
    if isinstance(value, traceback.StackSummary):
        return "stack", [list(frame) for frame in value]
    raise TypeError(f"a {type(value).__module__}.{type(value).__qualname__} cannot be passed between ranks.")


def _class(name: str, fits: Callable[[type], bool]) -> Any:
    module, _, attribute = name.partition(":")
    found = getattr(importlib.import_module(module), attribute, None) if f"{module}.".startswith(_PACKAGES) else None
    if not (isinstance(found, type) and found.__module__ == module and fits(found)):
        raise ValueError(f"{name} is no class that ranks pass to each other.")
    return found


def _instance(name: str, values: list[Any]) -> Any:
    """Rebuilds an object without calling any of its methods."""
    instance = object.__new__(_class(name, dataclasses.is_dataclass))
    for field, value in zip(dataclasses.fields(instance), values, strict=True):
        object.__setattr__(instance, field.name, value)
    return instance


def _constant(name: str) -> Any:
    if not isinstance(found := vars(torch).get(name.removeprefix("torch.")), _CONSTANTS):
        raise ValueError(f"{name} is no constant of torch's.")
    return found


def _tensor(dtype: str, shape: list[int], data: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=_constant(dtype))
    tensor.view(-1).view(torch.uint8).numpy()[:] = numpy.frombuffer(b64decode(data), numpy.uint8)
    return tensor


_READERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (dict, tuple, set, frozenset, str, torch.Size, Path, Decimal, uuid.UUID)},
    **{kind.__name__: _constant for kind in _CONSTANTS},
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda v: datetime.timedelta(*v),
    "pandas": lambda v: getattr(importlib.import_module("pandas"), "Timestamp" if v[0] else "Timedelta")(v[1]),
    "slice": lambda v: slice(*v),
    "range": lambda v: range(*v),
    "bytes": b64decode,
    "numbers": lambda v: array.array(v[0], b64decode(v[1])).tolist(),
    "tensor": lambda v: _tensor(*v),
    "numpy": lambda v: numpy.frombuffer(bytearray(b64decode(v[2])), v[0]).reshape(v[1])[()],
    "enum": lambda v: _class(v[0], lambda kind: issubclass(kind, enum.Enum))[v[1]],
    "named tuple": lambda v: tuple.__new__(_class(v[0], lambda kind: issubclass(kind, tuple)), v[1]),
    "error": RuntimeError,
    "stack": lambda v: traceback.StackSummary.from_list(map(tuple, v)),
    "checkpoint error": lambda v: importlib.import_module("torch.distributed.checkpoint").CheckpointException(*v),
}
