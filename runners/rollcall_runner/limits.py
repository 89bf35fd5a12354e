"""What this runner cannot run. Asked before a job is queued, and again when it starts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rollcall.spec import JobSpec

PRECISIONS = ("bf16", "fp32")
MODEL_TYPES = ("llama", "qwen2", "qwen3")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def unsupported_job(spec: JobSpec) -> Iterator[str]:
    if spec.scenario != "rl":
        yield f"the runner runs only `rl` scenarios, not `{spec.scenario}`. Select the entries that you can run."
        return
    settings = spec.settings
    if spec.framework != "vllm":
        yield f"`rl` generates with `framework: vllm`, not `{spec.framework}`."
    if spec.precision not in PRECISIONS:
        yield f"the trainer has no precision `{spec.precision}`. Use {' or '.join(PRECISIONS)}."
    sizes = {"gpus": spec.gpus, "nodes": spec.nodes} | {k: settings[k] for k in ("tp", "pp", "ep", "cp", "rollout-tp")}
    if parallel := [f"{name} {size}" for name, size in sizes.items() if size > 1]:
        yield f"the trainer runs on one GPU, but this job has {', '.join(parallel)}. Set each to 1."
    if settings["optimizer"] != "adam":
        yield f"the trainer has no `optimizer: {settings['optimizer']}`. Use `adam`."
    prompt, response = settings["max-prompt-len"], settings["max-response-len"]
    if prompt + response > settings["max-tokens-per-gpu"]:
        yield (
            f"max-prompt-len {prompt} + max-response-len {response} = {prompt + response} tokens do not fit "
            f"max-tokens-per-gpu {settings['max-tokens-per-gpu']}. Raise it, or lower either length."
        )


def unsupported_model(config: Mapping[str, Any], longest_sequence: int) -> Iterator[str]:
    """Judge a model's config.json. Anything that the trainer would silently compute differently is refused."""
    if config.get("model_type") not in MODEL_TYPES:
        yield f"its model_type is `{config.get('model_type')}`; the trainer knows {', '.join(MODEL_TYPES)}."
        return
    for key in ("quantization_config", "mlp_bias", "attention_bias", "use_sliding_window"):
        if config.get(key):
            yield f"its config.json sets `{key}`, which the trainer does not implement. Choose a model without it."
    if config.get("hidden_act", "silu") != "silu":
        yield f"its hidden_act is `{config['hidden_act']}`; the trainer implements only `silu`."
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _FIXED_ROPE_TYPES:
        yield f"its RoPE type is `{rope_type}`; the trainer knows {', '.join(_FIXED_ROPE_TYPES)}."
    positions = config.get("max_position_embeddings", longest_sequence)
    if rope_type == "default" and longest_sequence > positions:
        yield f"it has {positions} positions, but max-prompt-len + max-response-len is {longest_sequence}. Lower them."
