"""Writes the trained model as a folder that transformers and vLLM load."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from transformers import AutoConfig

from rollcall.spec import write_json
from rollcall_runner.training.atomic_folder import atomic_folder


def export_model(
    weights: Iterable[tuple[str, torch.Tensor]], source: Path, tokenizer: Any, target: Path, shard_size: str = "4GB"
) -> None:
    tensors = dict(weights)
    # Planned on meta tensors: ours share storage, and the planner would keep such tensors in one file.
    plan = split_torch_state_dict_into_shards(
        {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}, max_shard_size=shard_size
    )
    with atomic_folder(target) as folder:
        for file, names in plan.filename_to_tensors.items():
            save_file({name: tensors[name].to("cpu", copy=True) for name in names}, folder / file, {"format": "pt"})
        if plan.is_sharded:
            index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
            write_json(folder / "model.safetensors.index.json", index)
        AutoConfig.from_pretrained(source, dtype=next(iter(tensors.values())).dtype).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if (source / "generation_config.json").exists():
            shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
