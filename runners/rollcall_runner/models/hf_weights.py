"""Reads the tensors of a Hugging Face checkpoint, one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig

from rollcall.spec import UserError
from rollcall.spec.families import family_of
from rollcall_runner.models.weight_files import HEAD, places_of, stored_tensors


class HfWeights:
    """Reads a checkpoint's parameters, leaving out a tied head's spare copy, RoPE tables and what is only carried."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = AutoConfig.from_pretrained(folder)
        self._stored, carried = stored_tensors(folder), family_of(config.to_dict()).carried
        self._carried = [name for name in self._stored if name.startswith(carried)]
        spare = {*self._carried, *[HEAD] * bool(config.tie_word_embeddings)}
        kept = (name for name in self._stored if not name.endswith("rotary_emb.inv_freq") and name not in spare)
        self._places = dict(place for name in kept for place in places_of(name, self._stored[name].shape))
        self.shapes = {name: place.shape for name, place in self._places.items()}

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
        place = self._places[name]
        box = [slice(0, size) for size in place.shape]
        box[dim] = slice(start, min(start + length, place.shape[dim]))
        box[0] = slice(place.first_row + box[0].start, place.first_row + box[0].stop)
        with safe_open(self._stored[place.stored_name].file, "pt") as file:
            stored = file.get_slice(place.stored_name)
            return stored[tuple(box)] if place.expert is None else stored[(place.expert, *box)]
