"""Keeps torch from unpickling what another process or a file says. It has no option for that, hence the patches."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any
from unittest import mock

import torch
from torch.distributed import distributed_c10d

from rollcall_runner.runtime import wire

_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},  # its place in Python 3.13
}
# With `cpu-adam`, Megatron saves these classes among the settings of each parameter group, which a restore ignores.
_OPTIMIZER_CLASSES = (
    "torch.optim.adamw.AdamW",
    "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam",
    "apex.optimizers.fused_adam.FusedAdam",
)


class _Unused:
    """Stands in for a class that a checkpoint names, and runs none of its code."""


def send_objects_as_json() -> None:
    """Makes every object collective use JSON: ours, Megatron's, vLLM's and those of torch's checkpoints."""
    vars(distributed_c10d).update(_pickler=_Json, _unpickler=_Json)


class _Json:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def dump(self, value: Any) -> None:
        self._file.write(wire.encode(value))

    def load(self) -> Any:
        return wire.decode(self._file.read())


def load_metadata(file: IO[bytes]) -> Any:
    """Unpickles a checkpoint's `.metadata`, allowing only its own classes."""
    return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


@contextmanager
def restricted_unpickling() -> Iterator[None]:
    """Restricts a checkpoint's `.metadata` to its own classes, and its other files to tensors and plain values."""
    variables = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    earlier = {name: os.environ.get(name, "0") for name in variables}
    os.environ.update(variables)
    try:
        with (
            mock.patch("torch.distributed.checkpoint.filesystem.pickle", SimpleNamespace(load=load_metadata)),
            torch.serialization.safe_globals([(_Unused, name) for name in _OPTIMIZER_CLASSES]),
        ):
            yield
    finally:
        os.environ.update(earlier)
