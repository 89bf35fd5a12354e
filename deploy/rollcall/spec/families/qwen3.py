"""Describes Qwen3, dense and with experts."""

from __future__ import annotations

from rollcall.spec.families.family import Config, Experts, Family


def read(config: Config) -> Family:
    return Family(qk_norm=True)


def read_moe(config: Config) -> Family:
    experts = Experts(
        total=config.size("num_experts", "num_local_experts"),
        per_token=config.size("num_experts_per_tok"),
        inner=config.size("moe_intermediate_size"),
        are_normalised=bool(config.get("norm_topk_prob")),
    )
    return read(config)._replace(experts=experts)
