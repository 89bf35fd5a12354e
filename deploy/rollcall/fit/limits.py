"""What the runner cannot run. Asked before a job is queued, and again when it starts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rollcall.fit.data_limits import data_refusals
from rollcall.fit.dynamo_limits import DYNAMO, dynamo_refusals
from rollcall.fit.model_overrides import override_refusals, with_overrides
from rollcall.fit.objective_limits import objective_refusals
from rollcall.fit.serving_limits import unsupported_benchmark
from rollcall.fit.staleness import staleness_refusals
from rollcall.fit.temperature_limits import temperature_refusals
from rollcall.spec import JobSpec
from rollcall.spec.eval_sets import longest_sequence
from rollcall.spec.families import FAMILIES, Family, family_of, text_config
from rollcall.spec.lookup import reward_names, setting_of
from rollcall.spec.settings import RlKey, RlSettings

PRECISIONS = ("bf16", "fp32")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ABSENT_FEATURES = ("quantization_config", "mlp_bias", "attention_bias", "use_sliding_window", "mlp_only_layers")
_SIZES = (
    *("num_attention_heads", "num_key_value_heads", "num_hidden_layers", "max_position_embeddings"),
    *("intermediate_size", "moe_intermediate_size", "num_experts", "num_local_experts"),
)
_OWN_ENGINE_FLAGS = ("--host", "--port", "--uds", "--worker-extension-cls", "--api-key")
_OWN_ROUTER_FLAGS = ("--host", "--port", "--worker-urls", "--prometheus-host", "--prometheus-port", "--policy")
# These would give the engine another model than the trainer's.
_MODEL_CHANGING_FLAGS = ("--quantization", "-q", "--quantization-config")
# Only vLLM or only transformers reads each of these, and so would scale RoPE otherwise than the other.
_ONE_SIDED_YARN_KEYS = {
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "apply_yarn_scaling": True,
    "attention_factor": None,
}
_OTHER_MODEL = "Choose another model."


class Refusal(NamedTuple):
    setting: Literal[RlKey, "model", "precision", "framework"]  # the one to look at
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


def rank_count(spec: JobSpec) -> int:
    """Counts the runner's own processes. A benchmark has one, since its servers start theirs."""
    return (spec.gpus or spec.rl.cpu_ranks) if spec.is_training else spec.nodes


def unsupported_job(spec: JobSpec) -> Iterator[str]:
    if spec.is_training:
        yield from map(str, unsupported_training(spec.framework, spec.precision, spec.gpus, spec.nodes, spec.rl))
    else:
        yield from unsupported_benchmark(spec)


def unsupported_training(
    framework: str, precision: str, gpus: int, nodes: int, settings: RlSettings
) -> Iterator[Refusal]:
    rollout = settings.rollout
    framework = "vllm" if rollout.engine == "none" else framework  # `sft` starts no engine, so any entry will do
    if framework not in ("vllm", DYNAMO):
        yield Refusal("framework", f"`rl` cannot generate with `{framework}`.", f"Use `framework: vllm` or `{DYNAMO}`.")
    yield from map(Refusal._make, dynamo_refusals(framework, gpus, nodes, settings))
    yield from map(Refusal._make, temperature_refusals(settings))
    yield from map(Refusal._make, data_refusals(settings))
    yield from map(Refusal._make, objective_refusals(settings))
    if precision not in PRECISIONS:
        yield Refusal("precision", f"the trainer has no precision `{precision}`.", f"Use {' or '.join(PRECISIONS)}.")
    if nodes > 1 and (share := (gpus or settings.cpu_ranks) // nodes) % settings.rollout_tp:
        yield Refusal("rollout-tp", "an engine stays on one node.", f"Make `rollout-tp` divide its {share} ranks.")
    if settings.routing_replay and rollout.engine != "vllm":
        fix = "Drop `routing-replay`, or set `rollout.engine: vllm`."
        yield Refusal("routing-replay", "only vLLM reports its routing.", fix)
    if rollout.offload == "always" and (gpus == 0 or settings.rollout_gpus):
        cause = "the trainer shares no GPU with an engine, so there is nothing to offload."
        yield Refusal("rollout.offload", cause, "Drop `rollout.offload`.")
    yield from _unsupported_rollout(nodes, settings)
    yield from _unsupported_rewards(settings)
    prompt, response = settings.max_prompt_len, settings.max_response_len
    if prompt + response > settings.max_tokens_per_gpu * settings.cp:
        cause = (
            f"max-prompt-len {prompt} + max-response-len {response} = {prompt + response} tokens do not fit "
            f"max-tokens-per-gpu {settings.max_tokens_per_gpu}{f' × cp {settings.cp}' * (settings.cp > 1)}."
        )
        yield Refusal("max-tokens-per-gpu", cause, "Raise it or `cp`, or lower either length.")


def _unsupported_rewards(settings: RlSettings) -> Iterator[Refusal]:
    if settings.rewards and (name := setting_of(settings.mapping, "reward")):
        fix = f'Drop `reward`, and add `"{name}": 1` to `rewards` if it should count.'
        yield Refusal("reward", "both `reward` and `rewards` are set.", fix)
    if settings.rewards and not any(settings.rewards.values()):
        yield Refusal("rewards", "every weight of `rewards` is 0, so nothing would be learned.", "Raise one.")
    buffer, limit = (settings.reward_args or {}).get("overlong_buffer"), settings.max_response_len
    if isinstance(buffer, int | float) and buffer > limit and "length-penalty" in reward_names(settings.mapping):
        cause = f"overlong_buffer {buffer} is over max-response-len {limit}, so even an empty reply would be too long."
        yield Refusal("reward-args", cause, "Lower it.")


def _unsupported_rollout(nodes: int, settings: RlSettings) -> Iterator[Refusal]:
    rollout = settings.rollout
    routed = rollout.router != "direct"
    vllm_only: dict[RlKey, bool] = {"rollout.router": routed, "rollout.cache-salt": rollout.cache_salt is not None}
    for name, is_set in vllm_only.items():
        if is_set and rollout.engine != "vllm":
            fix = "Drop it, or set `rollout.engine: vllm`."
            yield Refusal(name, f"`{name}` does nothing for the embedded engine.", fix)
    if not routed and (rollout.router_args or rollout.router_program != "vllm-router"):
        cause = "`router-args` and `router-program` do nothing without a router."
        yield Refusal("rollout.router", cause, "Drop them, or set `rollout.router: consistent_hash`.")
    if routed and nodes > 1:
        yield Refusal("rollout.router", "a router reaches only the engines of its own node.", "Use `router: direct`.")
    yield from _own_flags("rollout.extra-args", rollout.extra_args, _OWN_ENGINE_FLAGS)
    yield from _own_flags("rollout.router-args", rollout.router_args, _OWN_ROUTER_FLAGS)
    for flag in _flags_among(rollout.extra_args, _MODEL_CHANGING_FLAGS):
        cause = f"with `{flag}` vLLM keeps its weights in another form, which a sync of the trainer's would corrupt."
        yield Refusal("rollout.extra-args", cause, "Drop it from `rollout.extra-args`.")
    yield from map(Refusal._make, staleness_refusals(settings))


def _own_flags(name: RlKey, words: Sequence[str], flags: tuple[str, ...]) -> Iterator[Refusal]:
    for flag in _flags_among(words, flags):
        cause = f"with `{flag}` the job could not reach or steer what it starts."
        yield Refusal(name, cause, f"Drop it from `{name}`.")


def _flags_among(words: Sequence[str], flags: tuple[str, ...]) -> list[str]:
    """vLLM also takes underscores in a flag, and `--flag.key` for a key of its JSON value."""
    return [flag for word in words if (flag := re.split("[=.]", word)[0].replace("_", "-")) in flags]


def unsupported_model(config: Mapping[str, Any], settings: RlSettings) -> Iterator[Refusal]:
    """Judge a model's config.json. Anything that the trainer would silently compute differently is refused."""
    if str(config.get("model_type")) not in FAMILIES:
        fix = f"The trainer knows {', '.join(FAMILIES)}."
        yield Refusal("model", f"its model_type is `{config.get('model_type')}`.", fix)
        return
    config = text_config(with_overrides(config, settings.model_config.mapping))
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    damaged = [key for key in _SIZES if config.get(key) is not None and type(config[key]) is not int]
    if damaged := damaged + ["rope_scaling"] * (not isinstance(rope, dict)):
        yield Refusal("model", f"its config.json has no valid `{damaged[0]}`.", "Download or save the model again.")
        return
    try:
        family = family_of(config)
    except ValueError as error:
        yield Refusal("model", f"{error}.", "Download or save the model again.")
        return
    is_set = {key: config.get(key) for key in (*_ABSENT_FEATURES, *family.refuses)}
    is_set["partial_rotary_factor"] = any(each.get("partial_rotary_factor") not in (None, 1) for each in (config, rope))
    for key, value in is_set.items():
        if value and key not in family.takes:
            yield Refusal("model", f"its config.json sets `{key}`, which the trainer does not implement.", _OTHER_MODEL)
    for key, only in (("hidden_act", "silu"), ("decoder_sparse_step", 1)):
        if config.get(key, only) != only:
            yield Refusal("model", f"its {key} is `{config[key]}`; the trainer implements only `{only}`.", _OTHER_MODEL)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _FIXED_ROPE_TYPES:
        yield Refusal("model", f"its RoPE type is `{rope_type}`.", f"The trainer knows {', '.join(_FIXED_ROPE_TYPES)}.")
    if rope_type == "yarn" and (one_sided := _one_sided_yarn_key(rope)):
        cause = f"its YaRN settings have `{one_sided}`, which only one of vLLM and the trainer would apply."
        yield Refusal("model", cause, "Remove it from config.json, in a copy of the model.")
    longest = longest_sequence(settings)
    positions = config.get("max_position_embeddings") or longest
    if rope_type == "default" and longest > positions:
        is_held_out = longest > settings.max_prompt_len + settings.max_response_len
        where = " in `eval`" * is_held_out
        cause = f"it has {positions} positions, but max-prompt-len + max-response-len is {longest}{where}."
        fix = f"Lower them, or set `model-config: {{max_position_embeddings: {longest}}}` to go past its training."
        yield Refusal("eval" if is_held_out else "max-response-len", cause, fix)
    yield from map(Refusal._make, override_refusals(config, settings))
    yield from _uneven_splits(config, family, settings)


def _one_sided_yarn_key(rope: Mapping[str, Any]) -> str | None:
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return "mscale"
    return next((key for key, neutral in _ONE_SIDED_YARN_KEYS.items() if rope.get(key, neutral) != neutral), None)


def _uneven_splits(config: Mapping[str, Any], family: Family, settings: RlSettings) -> Iterator[Refusal]:
    experts, layers = family.experts, config.get("num_hidden_layers")
    if not experts and settings.ep > 1:
        yield Refusal("ep", "it has no experts.", "Set `ep: 1`.")
    if not experts and settings.routing_replay:
        yield Refusal("routing-replay", "it has no experts.", "Drop `routing-replay`.")
    if experts and layers and 0 < layers // settings.pp <= experts.first_block and settings.pp > 1:
        yield Refusal("pp", f"pp {settings.pp} leaves its first stage no block with experts.", "Lower `pp`.")
    heads = config.get("num_attention_heads")
    units = config.get("intermediate_size") if not experts or experts.first_block else None
    kv_heads = config.get("num_key_value_heads") or heads
    heads_of_rank = heads // settings.tp if heads and heads % settings.tp == 0 else None
    copied = kv_heads and settings.rollout_tp % kv_heads == 0  # vLLM then gives each head to several GPUs
    splits: list[tuple[RlKey, int, int | None, str]] = [
        ("tp", settings.tp, kv_heads, "key-value heads"),
        ("tp", settings.tp, units, "MLP units"),
        ("tp", settings.tp, experts and experts.shared_inner, "shared MLP units"),
        ("cp", settings.cp, heads_of_rank, "attention heads" + " on each `tp` rank" * (settings.tp > 1)),
        ("rollout-tp", settings.rollout_tp, heads, "attention heads"),
        ("rollout-tp", settings.rollout_tp, None if copied else kv_heads, "key-value heads"),
        ("rollout-tp", settings.rollout_tp, units, "MLP units"),
        ("rollout-tp", settings.rollout_tp, experts and experts.inner, "MLP units"),
        ("pp", settings.pp, layers, "layers"),
        ("ep", settings.ep, experts and experts.total, "experts"),
    ]
    if net := family.delta_net:
        for_rank = net.key_heads // settings.tp if net.key_heads % settings.tp == 0 else None
        splits += [
            ("tp", settings.tp, net.key_heads, "delta-net key heads"),
            ("cp", settings.cp, for_rank, "delta-net key heads" + " on each `tp` rank" * (settings.tp > 1)),
            ("rollout-tp", settings.rollout_tp, net.key_heads, "delta-net key heads"),
        ]
    refused = set()
    for name, parts, whole, what in splits:
        if whole and whole % parts and name not in refused:
            refused.add(name)
            fix = f"Try `{name}: {math.gcd(whole, parts)}`."
            yield Refusal(name, f"{name} {parts} does not divide its {whole} {what}.", fix)
