"""Says what the runner cannot benchmark. It is asked before a job is queued, and again when it starts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollcall.spec import JobSpec
from rollcall.spec.settings import (
    FixedLengthsSettings,
    ReplaySettings,
    ServingDecode,
    ServingKey,
    ServingPrefill,
    ServingSettings,
)

_VARIABLE = re.compile(r"(?!BASH|(ENV|PS4|SHELLOPTS)=)[A-Za-z_]\w*=", re.ASCII)  # Bash would run some of its own
_BUILT_IN_ONLY: tuple[ServingKey, ...] = ("server", "requests-per-conc", "spec-tokens", "draft-model")
_ADD_SCRIPT = "Add `script: PATH`, a Bash script that starts the server and measures it (docs/serving.md)."


def server_ranks(server: ServingSettings | ServingPrefill | ServingDecode) -> int:
    """A row with `prefill` and `decode` has no server of its own, and so no ranks."""
    return (server.tp or 0) * server.pp * server.pcp_size


def pools_of(settings: ServingSettings) -> dict[str, ServingPrefill | ServingDecode]:
    """A single-node row has no pools."""
    return {"prefill": settings.prefill, "decode": settings.decode} if settings.prefill and settings.decode else {}


def pool_sizes(settings: ServingSettings) -> list[int]:
    return [pool.num_worker * server_ranks(pool) for pool in pools_of(settings).values()]


def unsupported_benchmark(spec: JobSpec) -> Iterator[str]:
    if spec.scenario == "replay":
        if spec.framework != "vllm":
            yield f"`replay` starts only `vllm` servers, not `{spec.framework}`. Use `framework: vllm`."
        if spec.nodes > 1:
            yield "the engines of a `replay` stay on one node. Lower `gpus` or `engines`."
    elif spec.serving.script:
        for name in _BUILT_IN_ONLY:
            if spec.setting(name) is not None:
                yield f"`{name}` does not reach a `script`, which starts its own server. Remove one of the two."
        if spec.serving.prefill and spec.serving.workspace:
            yield "`workspace` is for rows of one node. Remove it, and have the script write to $RESULT_DIR."
        if spec.serving.prefill:
            yield from _unsupported_pools(spec)
    elif spec.serving.prefill:
        yield f"Rollcall has no benchmark of its own for rows with `prefill` and `decode`. {_ADD_SCRIPT}"
    elif spec.serving.workspace:
        yield f"`workspace` is where a script runs, but the row has none. {_ADD_SCRIPT}"
    elif spec.scenario != "fixed-seq-len":
        yield f"Rollcall has no benchmark of its own for `{spec.scenario}`. {_ADD_SCRIPT}"
    elif spec.framework != "vllm":
        yield f"Rollcall starts only `vllm` servers, not `{spec.framework}`. {_ADD_SCRIPT}"
    else:
        yield from _unsupported_row(spec.fixed_lengths)


def _unsupported_pools(spec: JobSpec) -> Iterator[str]:
    pools, sizes = pools_of(spec.serving).values(), pool_sizes(spec.serving)
    share, remainder = divmod(spec.gpus, spec.nodes)
    if remainder or not share or any(size % share for size in sizes):
        yield (
            f"each node of a job gets the same number of GPUs, which pools of {sizes[0]} and {sizes[1]} on "
            f"{spec.nodes} node(s) do not allow. Give the pools whole nodes, or the same size."
        )
    for setting in (setting for pool in pools for setting in pool.additional_settings):
        if not _VARIABLE.match(setting):
            name = setting.partition("=")[0]
            yield f"`additional-settings` cannot give a script `{name}`. Write NAME=value, with no name of Bash's own."


def _unsupported_row(settings: FixedLengthsSettings) -> Iterator[str]:
    decoding, ep, spread = settings.spec_decoding, settings.ep, settings.tp * settings.pcp_size
    if decoding == "draft_model" and not settings.draft_model:
        yield "`spec-decoding: draft_model` does not say which model proposes. Add `draft-model`."
    if decoding != "draft_model" and settings.draft_model:
        yield "`draft-model` is not used. Set `spec-decoding: draft_model`, or remove it."
    if decoding == "none" and settings.spec_tokens:
        yield "`spec-tokens` is not used. Set `spec-decoding`, or remove it."
    if ep not in (1, spread):
        yield f"vLLM spreads experts over all {spread} GPUs or none, not {ep}. Set `ep: {spread}` or `ep: 1`."
    if settings.dp_attn and settings.dcp_size > 1:
        yield "`dp-attn` leaves no tensor-parallel GPUs for `dcp-size` to split. Remove one of the two."
    if settings.osl < 2:
        yield "a reply of one token has no time per output token. Set `osl` to 2 or more."
    if settings.router:
        yield f"the row names a `router`, but `fixed-seq-len` measures one server without any. {_ADD_SCRIPT}"


def unservable_model(config: Mapping[str, Any], kind: str, mapping: Mapping[str, Any]) -> Iterator[str]:
    """Judge a model's config.json by what vLLM is sure to refuse. Which architectures it knows is left to it."""
    heads, positions = config.get("num_attention_heads"), config.get("max_position_embeddings")
    settings = ServingSettings({"tp": ReplaySettings(mapping).tp} if kind == "replay" else mapping)
    tp = 1 if settings.dp_attn else settings.tp or 1
    if type(heads) is int and heads % tp:
        yield f"tp {tp} does not divide its {heads} attention heads. Try `tp: {math.gcd(heads, tp)}`."
    if heads and settings.ep > 1 and not any("expert" in key and value for key, value in config.items()):
        yield "it has no experts. Set `ep: 1`."
    longest = (settings.isl or 0) + (settings.osl or 0)
    if (most := fixed_positions(config)) and longest > most:
        yield f"it has {positions} positions, but isl + osl is {longest}. Lower them."


def fixed_positions(config: Mapping[str, Any]) -> int | None:
    """Returns the longest sequence of a model, unless its RoPE is scaled to reach further."""
    rope, positions = config.get("rope_parameters") or config.get("rope_scaling"), config.get("max_position_embeddings")
    scaled = isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default")) != "default"
    return positions if type(positions) is int and not scaled else None
