"""The tensors of a Hugging Face checkpoint, read one at a time."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from rollcall.spec import UserError


class HfWeights:
    """Only parameters count: not a tied head's spare copy, nor the RoPE tables that older checkpoints store."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        tied = AutoConfig.from_pretrained(folder).tie_word_embeddings
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is no mapping)
                        if not name.endswith("rotary_emb.inv_freq") and not (tied and name == "lm_head.weight"):
                            self._files[name] = path
                            self.shapes[name] = file.get_slice(name).get_shape()
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path}: no whole safetensors file ({error}). Download or save it again.") from error

    def require(self, shapes: dict[str, list[int]]) -> None:
        """Refuse files that do not hold exactly the model that their config.json describes."""
        for name in sorted(shapes.keys() | self.shapes.keys()):
            if shapes.get(name) != self.shapes.get(name):
                raise UserError(
                    f"{self._folder}: by config.json {name} is {shapes.get(name, 'absent')}, but in the weights it "
                    f"is {self.shapes.get(name, 'absent')}. Download or save the model again."
                )

    def read(self, name: str, dim: int, start: int, length: int) -> torch.Tensor:
        """A part of a tensor, cut short at its end. The rest is never loaded."""
        with safe_open(self._files[name], "pt") as file:
            return file.get_slice(name)[(*[slice(None)] * dim, slice(start, start + length))]


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return [folder / "model.safetensors"]
