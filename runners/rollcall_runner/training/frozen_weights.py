"""Keeps the weights that do not train in one buffer, which can leave the GPU as Megatron's own do."""

from __future__ import annotations

import itertools

import torch

_ALIGNMENT = 128  # elements; cuBLAS is slower on an operand that is not aligned
_PINNED_BYTES = 2**28  # PyTorch rounds each pinned block up to a power of two


class FrozenWeights:
    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        """Gives the parameters their places in the buffer, without their values."""
        sizes = (each.numel() + -each.numel() % _ALIGNMENT for each in parameters)
        like = parameters[0] if parameters else torch.empty(0)
        *starts, end = itertools.accumulate(sizes, initial=0)
        self._data = like.new_empty(end)
        for parameter, start in zip(parameters, starts, strict=True):
            parameter.data = self._data[start : start + parameter.numel()].view(parameter.shape)
        self._blocks = self._data.split(_PINNED_BYTES // like.element_size())
        self._on_host: list[torch.Tensor] = []

    def offload(self) -> None:
        """Frees the buffer. It never changes, so only the first call copies it."""
        if not self._on_host:
            pins = self._data.is_cuda
            self._on_host = [torch.empty_like(each, device="cpu", pin_memory=pins).copy_(each) for each in self._blocks]
        self._data.untyped_storage().resize_(0)

    def reload(self) -> None:
        if self._data.untyped_storage().nbytes() < self._data.nbytes:
            self._data.untyped_storage().resize_(self._data.nbytes)
            for block, copy in zip(self._blocks, self._on_host, strict=True):
                block.copy_(copy, non_blocking=True)
