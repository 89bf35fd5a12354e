"""What the runner cannot run. Asked before a job is queued, and again when it starts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rollcall.spec import JobSpec

PRECISIONS = ("bf16", "fp32")
MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ABSENT_FEATURES = ("quantization_config", "mlp_bias", "attention_bias", "use_sliding_window", "mlp_only_layers")


def rank_count(spec: JobSpec) -> int:
    return spec.gpus or spec.settings["cpu-ranks"]


def unsupported_job(spec: JobSpec) -> Iterator[str]:
    if spec.scenario != "rl":
        yield f"the runner runs only `rl` scenarios, not `{spec.scenario}`. Select the entries that you can run."
        return
    settings = spec.settings
    if spec.framework != "vllm":
        yield f"`rl` generates with `framework: vllm`, not `{spec.framework}`."
    if spec.precision not in PRECISIONS:
        yield f"the trainer has no precision `{spec.precision}`. Use {' or '.join(PRECISIONS)}."
    if spec.nodes > 1 and (share := rank_count(spec) // spec.nodes) % settings["rollout-tp"]:
        yield f"an engine stays on one node, so rollout-tp {settings['rollout-tp']} must divide its {share} ranks."
    if settings["cp"] > 1:
        yield "the trainer has no context parallelism. Set `cp: 1`."
    if settings["routing-replay"] and settings["rollout"]["engine"] != "vllm":
        yield "only vLLM reports its routing. Drop `routing-replay`, or set `rollout.engine: vllm`."
    if spec.gpus == 0 and settings["rollout"]["offload"] == "always":
        yield "without a GPU there is nothing to offload. Drop `rollout.offload`."
    prompt, response = settings["max-prompt-len"], settings["max-response-len"]
    if prompt + response > settings["max-tokens-per-gpu"]:
        yield (
            f"max-prompt-len {prompt} + max-response-len {response} = {prompt + response} tokens do not fit "
            f"max-tokens-per-gpu {settings['max-tokens-per-gpu']}. Raise it, or lower either length."
        )


def unsupported_model(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """Judge a model's config.json. Anything that the trainer would silently compute differently is refused."""
    if config.get("model_type") not in MODEL_TYPES:
        yield f"its model_type is `{config.get('model_type')}`; the trainer knows {', '.join(MODEL_TYPES)}."
        return
    for key in _ABSENT_FEATURES:
        if config.get(key):
            yield f"its config.json sets `{key}`, which the trainer does not implement. Choose a model without it."
    for key, only in (("hidden_act", "silu"), ("decoder_sparse_step", 1)):
        if config.get(key, only) != only:
            yield f"its {key} is `{config[key]}`; the trainer implements only `{only}`."
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _FIXED_ROPE_TYPES:
        yield f"its RoPE type is `{rope_type}`; the trainer knows {', '.join(_FIXED_ROPE_TYPES)}."
    longest = settings["max-prompt-len"] + settings["max-response-len"]
    positions = config.get("max_position_embeddings", longest)
    if rope_type == "default" and longest > positions:
        yield f"it has {positions} positions, but max-prompt-len + max-response-len is {longest}. Lower them."
    yield from _uneven_splits(config, settings)


def _uneven_splits(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    experts = config.get("num_experts") or config.get("num_local_experts")
    if not experts and (settings["ep"] > 1 or settings["routing-replay"]):
        yield "it has no experts. Set `ep: 1`, and drop `routing-replay`."
    heads = config.get("num_attention_heads")
    for name, whole, what in (
        ("tp", config.get("num_key_value_heads") or heads, "key-value heads"),
        ("tp", None if experts else config.get("intermediate_size"), "MLP units"),
        ("rollout-tp", heads, "attention heads"),
        ("pp", config.get("num_hidden_layers"), "layers"),
        ("ep", experts, "experts"),
    ):
        if whole and whole % settings[name]:
            best = max(size for size in range(1, settings[name]) if whole % size == settings[name] % size == 0)
            yield f"{name} {settings[name]} does not divide its {whole} {what}. Try `{name}: {best}`."
