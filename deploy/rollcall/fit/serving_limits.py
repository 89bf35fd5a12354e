"""What the runner cannot benchmark. Asked before a job is queued, and again when it starts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollcall.spec import JobSpec

POOLS = ("prefill", "decode")
_VARIABLE = re.compile(r"(?!BASH|(ENV|PS4|SHELLOPTS)=)[A-Za-z_]\w*=", re.ASCII)  # Bash would run some of its own
_BUILT_IN_ONLY = ("server", "requests-per-conc", "spec-tokens", "draft-model")
_ADD_SCRIPT = "Add `script: PATH`, a Bash script that starts the server and measures it (docs/serving.md)."


def server_ranks(settings: Mapping[str, Any]) -> int:
    return int(settings["tp"] * settings.get("pp", 1) * settings.get("pcp-size", 1))


def unsupported_benchmark(spec: JobSpec) -> Iterator[str]:
    settings = spec.settings
    if spec.scenario == "replay":
        if spec.framework != "vllm":
            yield f"`replay` starts only `vllm` servers, not `{spec.framework}`. Use `framework: vllm`."
        if spec.nodes > 1:
            yield "the engines of a `replay` stay on one node. Lower `gpus` or `engines`."
    elif "script" in settings:
        for name in _BUILT_IN_ONLY:
            if name in settings:
                yield f"`{name}` does not reach a `script`, which starts its own server. Remove one of the two."
        if "prefill" in settings:
            yield from _unsupported_pools(spec)
    elif "prefill" in settings:
        yield f"Rollcall has no benchmark of its own for rows with `prefill` and `decode`. {_ADD_SCRIPT}"
    elif spec.scenario != "fixed-seq-len":
        yield f"Rollcall has no benchmark of its own for `{spec.scenario}`. {_ADD_SCRIPT}"
    elif spec.framework != "vllm":
        yield f"Rollcall starts only `vllm` servers, not `{spec.framework}`. {_ADD_SCRIPT}"
    else:
        yield from _unsupported_row(settings)


def _unsupported_pools(spec: JobSpec) -> Iterator[str]:
    pools = [spec.settings[name] for name in POOLS]
    sizes = [pool["num-worker"] * server_ranks(pool) for pool in pools]
    share, remainder = divmod(spec.gpus, spec.nodes)
    if remainder or not share or any(size % share for size in sizes):
        yield (
            f"each node of a job gets the same number of GPUs, which pools of {sizes[0]} and {sizes[1]} on "
            f"{spec.nodes} node(s) do not allow. Give the pools whole nodes, or the same size."
        )
    for setting in (setting for pool in pools for setting in pool["additional-settings"]):
        if not _VARIABLE.match(setting):
            name = setting.partition("=")[0]
            yield f"`additional-settings` cannot give a script `{name}`. Write NAME=value, with no name of Bash's own."


def _unsupported_row(settings: Mapping[str, Any]) -> Iterator[str]:
    decoding, ep, spread = settings["spec-decoding"], settings["ep"], settings["tp"] * settings["pcp-size"]
    if decoding == "draft_model" and "draft-model" not in settings:
        yield "`spec-decoding: draft_model` does not say which model proposes. Add `draft-model`."
    if decoding != "draft_model" and "draft-model" in settings:
        yield "`draft-model` is not used. Set `spec-decoding: draft_model`, or remove it."
    if decoding == "none" and "spec-tokens" in settings:
        yield "`spec-tokens` is not used. Set `spec-decoding`, or remove it."
    if ep not in (1, spread):
        yield f"vLLM spreads experts over all {spread} GPUs or none, not {ep}. Set `ep: {spread}` or `ep: 1`."
    if settings["dp-attn"] and settings["dcp-size"] > 1:
        yield "`dp-attn` leaves no tensor-parallel GPUs for `dcp-size` to split. Remove one of the two."
    if settings["osl"] < 2:
        yield "a reply of one token has no time per output token. Set `osl` to 2 or more."
    if "router" in settings:
        yield f"the row names a `router`, but `fixed-seq-len` measures one server without any. {_ADD_SCRIPT}"


def unservable_model(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """Judge a model's config.json by what vLLM is sure to refuse. Which architectures it knows is left to it."""
    heads, positions = config.get("num_attention_heads"), config.get("max_position_embeddings")
    tp = 1 if settings.get("dp-attn") else settings["tp"]
    if type(heads) is int and heads % tp:
        yield f"tp {tp} does not divide its {heads} attention heads. Try `tp: {math.gcd(heads, tp)}`."
    if heads and settings.get("ep", 1) > 1 and not any("expert" in key and value for key, value in config.items()):
        yield "it has no experts. Set `ep: 1`."
    longest = settings.get("isl", 0) + settings.get("osl", 0)
    if (most := fixed_positions(config)) and longest > most:
        yield f"it has {positions} positions, but isl + osl is {longest}. Lower them."


def fixed_positions(config: Mapping[str, Any]) -> int | None:
    """The longest sequence of a model, unless its RoPE is scaled to reach further."""
    rope, positions = config.get("rope_parameters") or config.get("rope_scaling"), config.get("max_position_embeddings")
    scaled = isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default")) != "default"
    return positions if type(positions) is int and not scaled else None
