"""Describes Mistral's dense text models, with or without a sliding window."""

from __future__ import annotations

from rollcall.spec.families.family import Config, Family


def read(config: Config) -> Family:
    has_window = config.get("sliding_window", True) is not None
    return Family(
        window=config.size("sliding_window", default=4096) if has_window else None,
        # The first gives only some blocks the window, and only vLLM reads the others.
        refuses=("layer_types", "llama_4_scaling", "ada_rms_norm_t_cond"),
    )
