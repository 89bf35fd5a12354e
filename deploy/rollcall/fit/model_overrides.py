"""Applies `model-config` to a model's config.json, which transformers 4 and 5 lay out differently."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rollcall.spec.eval_sets import longest_sequence
from rollcall.spec.settings import RlKey, RlSettings

_OF_ANY_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if overrides and isinstance(text := config.get("text_config"), dict):
        return {**config, "text_config": with_overrides(text, overrides)}
    plain = dict(overrides)
    theta, scaling = plain.pop("rope_theta", None), plain.pop("rope_scaling", None)
    changed = {**config, **plain}
    if not (theta or scaling):
        return changed
    key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    rope = dict(own) if isinstance(own := config.get(key), dict) else {}
    if scaling:
        # vLLM has no default for this length, and transformers' would be the new `max_position_embeddings`.
        trained_on = rope.get("original_max_position_embeddings") or config.get("max_position_embeddings")
        rope = {name: value for name, value in rope.items() if name in _OF_ANY_SCALING}
        rope |= {"original_max_position_embeddings": trained_on} if scaling.get("rope_type") == "yarn" else {}
        rope |= scaling
    if theta and (key == "rope_parameters" or "rope_theta" in rope):
        rope["rope_theta"] = theta
    if theta and (key == "rope_scaling" or "rope_theta" in config):
        changed["rope_theta"] = theta
    if key == "rope_parameters":
        changed.pop("rope_scaling", None)  # transformers would prefer it
    return changed | {key: rope or None}


def override_refusals(config: Mapping[str, Any], settings: RlSettings) -> Iterator[tuple[RlKey, str, str]]:
    """Judges the scaling that `model-config` asks for. `config` has it already."""
    if not (scaling := settings.model_config.rope_scaling) or "rope_type" not in scaling.mapping:
        return  # the `schema` rule asks for the type
    setting: RlKey = "model-config.rope_scaling"
    kind, config = scaling.rope_type, config.get("text_config") or config
    takes = {"default": (), "linear": ("factor",), "yarn": ("factor", "original_max_position_embeddings")}[kind]
    if idle := [key for key in scaling.mapping if key not in ("rope_type", *takes)]:
        yield setting, f"`{idle[0]}` does nothing with `rope_type: {kind}`.", "Drop it."
    elif takes and not scaling.factor:
        yield setting, f"`rope_type: {kind}` needs a `factor`.", "Add `factor: 4`, for sequences 4 times as long."
    elif scaling.factor:
        rope = config.get("rope_parameters") or config["rope_scaling"]
        length = rope["original_max_position_embeddings"] if kind == "yarn" else config.get("max_position_embeddings")
        if length and (longest := longest_sequence(settings)) > length * scaling.factor:
            cause = f"{scaling.factor:g} × its {length} positions are fewer than the job's {longest} tokens."
            yield setting, cause, f"Raise `factor` to {-(-longest // length)}, or lower the lengths."
