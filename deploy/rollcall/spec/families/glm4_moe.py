"""GLM-4.5 and GLM-4.5-Air have sigmoid routing, a shared expert, dense first blocks and RoPE on half of each head."""

from __future__ import annotations

from rollcall.spec.families.family import Config, Experts, Family, SigmoidRouting


def read(config: Config) -> Family:
    blocks, inner = config.size("num_hidden_layers"), config.size("moe_intermediate_size")
    groups = config.size("n_group", default=1), config.size("topk_group", default=1)
    experts = Experts(
        total=config.size("n_routed_experts"),
        per_token=config.size("num_experts_per_tok"),
        inner=inner,
        are_normalised=bool(config.get("norm_topk_prob", True)),
        sigmoid=SigmoidRouting(*groups, scale=config.factor("routed_scaling_factor")),
        first_block=config.size("first_k_dense_replace", default=1, least=0),
        shared_inner=inner * config.size("n_shared_experts", default=1),
    )
    drafts = config.size("num_nextn_predict_layers", "num_mtp_layers", default=1, least=0)
    return Family(
        qkv_bias=bool(config.get("attention_bias")),
        qk_norm=bool(config.get("use_qk_norm")),
        experts=experts,
        carried=tuple(f"model.layers.{blocks + number}." for number in range(drafts)),  # for speculative decoding
        draft_blocks=drafts,
        takes=("attention_bias", "partial_rotary_factor"),
    )
