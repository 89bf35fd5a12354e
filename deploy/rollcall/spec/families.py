"""The table of model families that the trainer knows. `check`, the memory estimate and the trainer read it."""

from __future__ import annotations

from typing import NamedTuple


class Family(NamedTuple):
    """How a family differs from Llama. What a row does not claim is off."""

    qkv_bias: bool = False
    qk_norm: bool = False
    has_experts: bool = False  # in every block, in place of the MLP


# The keys are the `model_type` of config.json.
FAMILIES = {
    "llama": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True, has_experts=True),
}
