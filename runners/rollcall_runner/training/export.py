"""Writes the trained model as a folder that transformers and vLLM load."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from rollcall.fit.memory import EXPORT_SHARD_BYTES
from rollcall.spec import JobSpec, RunFolder, write_json
from rollcall_runner.models.adapter_files import ADAPTER_FOLDER, base_of, write_adapter
from rollcall_runner.models.description import copy_description
from rollcall_runner.models.hf_weights import HfWeights
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.atomic_folder import atomic_folder
from rollcall_runner.training.trainer import Trainer

_Weights = Iterable[tuple[str, torch.Tensor]]


def export_trained(trainer: Trainer, source: Path, spec: JobSpec, run: RunFolder) -> None:
    """Exports a job's model, and within it any adapters on their own. `source` is the model that it began with."""
    with atomic_folder(run.export, trainer.team) as folder:
        write_model(trainer.team, trainer.weights(), source, folder, EXPORT_SHARD_BYTES)
        if trainer.adapted and trainer.team.is_first:
            factors = ((name, each.to("cpu", torch.float32).numpy()) for name, each in trainer.adapters())
            family = trainer.policy.shape.family
            write_adapter(folder / ADAPTER_FOLDER, factors, trainer.adapted, family, base_of(spec, run))
        else:
            collections.deque(trainer.adapters(), maxlen=0)


def write_model(team: Team, weights: _Weights, source: Path, folder: Path, shard_bytes: int) -> None:
    """The first rank writes one shard at a time, and the others only hand it their parts."""
    if not team.is_first:
        collections.deque(weights, maxlen=0)
        return
    files: dict[str, str] = {}
    size, dtypes, everything = 0, [], itertools.chain(weights, HfWeights(source).carried())
    for number, shard in enumerate(_shards(everything, shard_bytes), 1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, and writes 0600
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
        dtypes.append(next(iter(shard.values())).dtype)
        shard.clear()  # or it would be held while the next one fills
    if number == 1:
        (folder / file).rename(folder / "model.safetensors")
    else:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})
    # The first type is the embedding's. That of a router's bias, or of a carried tensor, may differ.
    copy_description(source, folder, str(dtypes[0]).removeprefix("torch."))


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
