"""Says which tensors LoRA adapts and which model they belong to, and writes them as PEFT does, without torch."""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from rollcall.spec import JobSpec, RunFolder, write_json
from rollcall.spec.families import Family
from rollcall_runner.models.weight_files import stored_bytes

ADAPTER_FOLDER = "adapter"  # not beside the merged model, where transformers would load the adapter in its place
_ADAPTED = re.compile(r"\.(\w+_proj|in_proj_\w+)\.weight$")
_OF_AN_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.lora_([AB])\.weight")
_SAMPLED_BYTES = 4096


class Adapted(NamedTuple):
    """Describes a set of adapters. A checkpoint stores it, since they are of use only with the same frozen model."""

    rank: int
    alpha: float
    frozen: str  # that model's `frozen_digest`
    tied: bool  # whether its head is its embedding, which its config.json may misstate


def is_adapted(name: str) -> bool:
    return bool(_ADAPTED.search(name))


def factor_name(weight: str, letter: str) -> str:
    return f"{weight.removesuffix('.weight')}.lora_{letter}.weight"


def frozen_digest(model: Path, family: Family) -> str:
    """Hashes the beginning of each tensor of the model's blocks, since any training changes weights throughout."""
    digest = hashlib.sha256()
    for name, place in sorted(stored_bytes(model).items()):
        if name.startswith(f"{family.prefix}.layers.") and not name.startswith(family.carried):
            digest.update(name.encode() + place.read(0, min(place.size, _SAMPLED_BYTES)))
    return digest.hexdigest()


def base_of(spec: JobSpec, run: RunFolder) -> dict[str, Any]:
    """Names the job's frozen model, in the keys of PEFT's config."""
    if run.start_model.exists():
        return {"base_model_name_or_path": str(run.start_model), "revision": None}
    return {"base_model_name_or_path": spec.model, "revision": spec.model_revision}


def write_adapter(
    folder: Path, factors: Iterable[tuple[str, np.ndarray]], adapted: Adapted, family: Family, base: dict[str, Any]
) -> None:
    """Writes fp32 factors, which come under the names that `factor_name` gives, with each expert's on their own."""
    tensors, stacks = dict(factors), []
    if family.experts and family.experts.may_be_stacked:
        tensors, stacks = _with_stacked_experts(tensors), ["experts.gate_up_proj", "experts.down_proj"]
    modules = {name.split(".")[-3] for name in tensors} - {"experts", "base_layer"}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": adapted.rank, "lora_alpha": adapted.alpha}
    config |= {"lora_dropout": 0.0, "bias": "none", "inference_mode": True, "target_modules": sorted(modules)}
    folder.mkdir()
    write_json(folder / "adapter_config.json", config | base | ({"target_parameters": stacks} if stacks else {}))
    named = {f"base_model.model.{name}": np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(named, file := folder / "adapter_model.safetensors", {"format": "pt"})
    file.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, and writes 0600


def _with_stacked_experts(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Joins a block's experts as PEFT's `target_parameters` has them, and as vLLM wants them for such a family."""
    others: dict[str, np.ndarray] = {}
    blocks: dict[str, dict[tuple[str, str], dict[int, np.ndarray]]] = {}
    for name, tensor in tensors.items():
        if found := _OF_AN_EXPERT.fullmatch(name):
            blocks.setdefault(found[1], collections.defaultdict(dict))[found[3], found[4]][int(found[2])] = tensor
        else:
            others[name] = tensor
    for block, its in blocks.items():
        stacked = {key: np.stack([experts[number] for number in sorted(experts)]) for key, experts in its.items()}
        stacked["gate_proj", "B"] = np.concatenate([stacked["gate_proj", "B"], stacked["up_proj", "B"]], axis=1)
        # PEFT wraps the experts twice, and the inner wrapper is that of the gate and the up projection.
        for owner, projection in ((f"{block}.base_layer", "gate_proj"), (block, "down_proj")):
            a, b = stacked[projection, "A"], stacked[projection, "B"]
            others[f"{owner}.lora_A.weight"] = a.reshape(-1, a.shape[2])
            others[f"{owner}.lora_B.weight"] = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
    return others
