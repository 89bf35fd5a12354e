"""The table of model families that the trainer knows. `check`, the memory estimate and the trainer read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rollcall.spec.families import glm4_moe, llama, mistral, qwen2, qwen3
from rollcall.spec.families.family import Config, Experts, Family, SigmoidRouting

__all__ = ["FAMILIES", "Config", "Experts", "Family", "SigmoidRouting", "family_of"]

# The keys are the `model_type` of config.json.
FAMILIES: dict[str, Callable[[Config], Family]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3.read_moe,
    "glm4_moe": glm4_moe.read,
}


def family_of(config: Mapping[str, Any]) -> Family:
    """Reads an unknown family as Llama. Raises ValueError, which names the key, where a value cannot be used."""
    return FAMILIES.get(str(config.get("model_type")), llama.read)(Config(config))
