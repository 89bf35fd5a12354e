"""Shares one flat bucket that the trainer fills and the engine reads: CUDA IPC on a GPU, a mapped file on a CPU.

Only JSON describes it, so no pickle crosses HTTP, and the number of transfers follows bytes, not tensors.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from rollcall.fit.memory import BUCKET_BYTES
from rollcall_runner.rollout.engine import NamedTensors

_ALIGNMENT = 256
Layout = list[dict[str, Any]]


def bucket_bytes(shapes: Iterable[list[int]], dtype: torch.dtype) -> int:
    sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
    return max(max(sizes), min(sum(sizes), BUCKET_BYTES))


class WeightBucket:
    def __init__(self, data: torch.Tensor, file: Path | None = None) -> None:
        self._data = data
        self._file = file

    @classmethod
    def create(cls, size: int, device: torch.device, file: Path) -> WeightBucket:
        """Allocates a bucket. `file` backs it only where there is no GPU."""
        if device.type == "cuda":
            return cls(torch.empty(size, dtype=torch.uint8, device=device))
        return cls(torch.from_file(str(file), shared=True, size=size, dtype=torch.uint8), file)

    def handle(self) -> dict[str, Any]:
        if self._file:
            return {"file": str(self._file), "size": len(self._data)}
        parts = self._data.untyped_storage()._share_cuda_()
        return {"cuda": [{"hex": part.hex()} if isinstance(part, bytes) else part for part in parts]}

    @classmethod
    def open(cls, handle: dict[str, Any]) -> WeightBucket:
        if "file" in handle:
            return cls(torch.from_file(handle["file"], shared=True, size=handle["size"], dtype=torch.uint8))
        parts = [bytes.fromhex(part["hex"]) if isinstance(part, dict) else part for part in handle["cuda"]]
        # The handle begins with the device's number, which the engine counts differently.
        storage = torch.UntypedStorage._new_shared_cuda(torch.cuda.current_device(), *parts[1:])
        return cls(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))

    def buckets_of(self, weights: NamedTensors) -> Iterator[Layout]:
        """Fills the bucket repeatedly and yields each layout. The reader must finish one before asking for the next."""
        layout: Layout = []
        offset = 0
        for name, tensor in weights:
            if offset + tensor.nbytes > len(self._data):
                self.wait()
                yield layout
                layout, offset = [], 0
            dtype = str(tensor.dtype).removeprefix("torch.")
            layout.append({"name": name, "dtype": dtype, "shape": list(tensor.shape), "offset": offset})
            self._view(layout[-1]).copy_(tensor)
            offset += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        self.wait()
        yield layout

    def read(self, layout: Layout) -> list[tuple[str, torch.Tensor]]:
        return [(entry["name"], self._view(entry)) for entry in layout]

    def wait(self) -> None:
        """Waits for this process's copies, since the trainer and the engine share no CUDA stream."""
        if self._data.is_cuda:
            torch.cuda.synchronize()

    def _view(self, entry: dict[str, Any]) -> torch.Tensor:
        dtype = getattr(torch, entry["dtype"])
        size = math.prod(entry["shape"]) * dtype.itemsize
        return self._data[entry["offset"] : entry["offset"] + size].view(dtype).view(entry["shape"])
