"""Writes safetensors files a block at a time. The library itself needs a whole file's tensors in memory."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.spec import write_json
from rollcall_runner.models.weight_files import INDEX, SINGLE_FILE, StoredBytes, stored_bytes
from rollcall_runner.tasks.data.progress import with_bar

BLOCK_BYTES = 2**25


class Planned(NamedTuple):
    """Describes a tensor whose content is read only as it is written."""

    name: str
    kind: str  # as safetensors spells it
    shape: list[int]
    size: int  # in bytes
    blocks: Iterable[bytes | memoryview]


def write_weights(tensors: Sequence[Planned], folder: Path, shard_bytes: int) -> None:
    shards: list[list[Planned]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and size + tensor.size > shard_bytes:
            shards, size = [*shards, []], 0
        shards[-1].append(tensor)
        size += tensor.size
    files = [f"model-{number:05}.safetensors" for number in range(1, len(shards) + 1)] if shards[1:] else [SINGLE_FILE]
    for file, shard in with_bar(list(zip(files, shards, strict=True)), "Exporting", unit=" files"):
        _write_file(folder / file, shard)
    if shards[1:]:
        places = {tensor.name: file for file, shard in zip(files, shards, strict=True) for tensor in shard}
        size = sum(tensor.size for tensor in tensors)
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def copied_tensors(model: Path, beginnings: tuple[str, ...]) -> Iterator[Planned]:
    """Plans a copy of those of a Hugging Face model's tensors whose names begin so."""
    for name, its in stored_bytes(model).items():
        if name.startswith(beginnings):
            yield Planned(name, its.kind, its.shape, its.size, _blocks(its))


def _blocks(stored: StoredBytes) -> Iterator[bytes]:
    return (stored.read(at, min(at + BLOCK_BYTES, stored.size)) for at in range(0, stored.size, BLOCK_BYTES))


def _write_file(path: Path, tensors: list[Planned]) -> None:
    tensors = sorted(tensors, key=lambda each: -each.size // max(math.prod(each.shape), 1))  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        header[tensor.name] = {"dtype": tensor.kind, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(block for tensor in tensors for block in tensor.blocks)
        file.flush()
        os.fsync(file.fileno())
