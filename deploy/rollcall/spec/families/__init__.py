"""Lists the model families that the trainer knows. `check`, the memory estimate and the trainer read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rollcall.spec.families import glm4_moe, llama, mistral, qwen2, qwen3, qwen3_5
from rollcall.spec.families.family import Config, DeltaNet, Experts, Family, SigmoidRouting

__all__ = ["FAMILIES", "Config", "DeltaNet", "Experts", "Family", "SigmoidRouting", "family_of", "text_config"]

# The keys are the `model_type` of config.json.
FAMILIES: dict[str, Callable[[Config], Family]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3.read_moe,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_moe": qwen3_5.read_moe,
    "glm4_moe": glm4_moe.read,
}


def family_of(config: Mapping[str, Any]) -> Family:
    """Reads an unknown family as Llama. Raises ValueError, which names the key, where a value cannot be used."""
    return FAMILIES.get(str(config.get("model_type")), llama.read)(text_config(config))


def text_config(config: Mapping[str, Any]) -> Config:
    """Lifts the language model's keys out of a multimodal config, which keeps its say on the type and the head."""
    if not isinstance(text := config.get("text_config"), dict):
        return Config(config)
    outer = {key: value for key, value in config.items() if key != "text_config"}
    return Config(outer | text | {key: config.get(key) for key in ("model_type", "tie_word_embeddings")})
