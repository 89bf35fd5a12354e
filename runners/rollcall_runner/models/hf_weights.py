"""Reads the tensors of a Hugging Face checkpoint, one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig

from rollcall.spec import UserError
from rollcall.spec.families import family_of
from rollcall_runner.models.weight_files import HEAD, stored_tensors


class HfWeights:
    """Reads a checkpoint's parameters, leaving out a tied head's spare copy, RoPE tables and what is only carried."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = AutoConfig.from_pretrained(folder)
        self._stored, carried = stored_tensors(folder), family_of(config.to_dict()).carried
        self._carried = [name for name in self._stored if name.startswith(carried)]
        spare = {*self._carried, *[HEAD] * bool(config.tie_word_embeddings)}
        self.shapes = {
            name: tensor.shape
            for name, tensor in self._stored.items()
            if not name.endswith("rotary_emb.inv_freq") and name not in spare
        }

    def carried(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors that neither the trainer nor the engine uses, and that an export keeps."""
        for name in self._carried:
            with safe_open(self._stored[name].file, "pt") as file:
                yield name, file.get_tensor(name)

    def require(self, shapes: dict[str, list[int]]) -> None:
        """Refuses files that do not hold exactly the model that their config.json describes."""
        for name in sorted(shapes.keys() | self.shapes.keys()):
            if shapes.get(name) != self.shapes.get(name):
                raise UserError(
                    f"{self._folder}: by config.json {name} is {shapes.get(name, 'absent')}, but in the weights it "
                    f"is {self.shapes.get(name, 'absent')}. Download or save the model again."
                )

    def read(self, name: str, dim: int, start: int, length: int) -> torch.Tensor:
        """Reads a slice of a tensor, cut short at the tensor's end. The rest is never loaded."""
        with safe_open(self._stored[name].file, "pt") as file:
            return file.get_slice(name)[(*[slice(None)] * dim, slice(start, start + length))]
