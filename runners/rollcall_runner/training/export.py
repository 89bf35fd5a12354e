"""Writes the trained model as a folder that transformers and vLLM load."""

from __future__ import annotations

import collections
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from rollcall.spec import write_json
from rollcall_runner.team import Team
from rollcall_runner.training.atomic_folder import atomic_folder

_Weights = Iterable[tuple[str, torch.Tensor]]


def export_model(team: Team, weights: _Weights, source: Path, target: Path, shard_bytes: int = 4 * 10**9) -> None:
    """The first rank writes, and holds one shard at a time. The others only hand it their parts."""
    with atomic_folder(target, team) as folder:
        if not team.is_first:
            collections.deque(weights, maxlen=0)
            return
        files: dict[str, str] = {}
        size = 0
        for number, shard in enumerate(_shards(weights, shard_bytes), 1):
            file = f"model-{number:05}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            files |= dict.fromkeys(shard, file)
            size += sum(tensor.nbytes for tensor in shard.values())
            dtype = next(iter(shard.values())).dtype
        if number == 1:
            (folder / file).rename(folder / "model.safetensors")
        else:
            write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})
        AutoConfig.from_pretrained(source, dtype=dtype).save_pretrained(folder)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
        if (source / "generation_config.json").exists():
            shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")


def _shards(weights: _Weights, shard_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard
