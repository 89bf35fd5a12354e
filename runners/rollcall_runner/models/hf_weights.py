"""Reads the tensors of a Hugging Face checkpoint, one at a time."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig

from rollcall.spec import UserError
from rollcall_runner.models.weight_files import HEAD, stored_tensors


class HfWeights:
    """Reads a checkpoint's parameters, leaving out a tied head's spare copy and stored RoPE tables."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        tied = AutoConfig.from_pretrained(folder).tie_word_embeddings
        self._stored = {
            name: tensor
            for name, tensor in stored_tensors(folder).items()
            if not name.endswith("rotary_emb.inv_freq") and not (tied and name == HEAD)
        }
        self.shapes = {name: tensor.shape for name, tensor in self._stored.items()}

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
