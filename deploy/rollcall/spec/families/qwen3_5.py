"""Qwen3.5, dense or with experts, has a gated delta net in most blocks, and gated attention in the others.

Only the language model is trained. The vision tower and the layer for speculative decoding are carried.
"""

from __future__ import annotations

from rollcall.spec.families.family import Config, DeltaNet, Experts, Family

_LINEAR, _FULL = "linear_attention", "full_attention"
_TOWER = {
    **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 3584, "in_channels": 3},
    **{"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304},
}


def read(config: Config) -> Family:
    delta_net = DeltaNet(
        blocks=_delta_net_blocks(config),
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_size=config.size("linear_key_head_dim"),
        value_size=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim"),
    )
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):  # only vLLM reads it
        raise ValueError("its config.json has no valid `output_gate_type`")
    return Family(
        qk_norm=True,
        gated_attention=True,
        zero_centred_norms=True,
        delta_net=delta_net,
        prefix="model.language_model",
        carried=("model.visual.", "mtp."),
        draft_blocks=config.size("mtp_num_hidden_layers", default=0, least=0),
        tower_parameters=_tower_parameters(config.get("vision_config")),
        engine_flags=("--language-model-only", "--mamba-ssm-cache-dtype", "float32"),  # as the trainer's state is
        takes=("partial_rotary_factor",),
    )


def read_moe(config: Config) -> Family:
    if not config.get("norm_topk_prob", True):  # only vLLM reads it
        raise ValueError("its config.json has no valid `norm_topk_prob`")
    experts = Experts(
        total=config.size("num_experts"),
        per_token=config.size("num_experts_per_tok"),
        inner=config.size("moe_intermediate_size"),
        are_normalised=True,
        shared_inner=config.size("shared_expert_intermediate_size"),
        shared_name="shared_expert",
        shared_gate=True,
        may_be_stacked=True,
    )
    return read(config)._replace(experts=experts)


def _tower_parameters(vision: object) -> int:
    if not isinstance(vision, dict):
        return 0
    # The tower is never built, so a value that is no size counts as the default, and refuses nothing.
    size = _TOWER | {key: value for key, value in vision.items() if key in _TOWER and type(value) is int}
    hidden, merged = size["hidden_size"], size["hidden_size"] * size["spatial_merge_size"] ** 2
    patch = size["in_channels"] * size["temporal_patch_size"] * size["patch_size"] ** 2
    blocks = size["depth"] * (4 * hidden + 2 * size["intermediate_size"])
    return hidden * (patch + size["num_position_embeddings"] + blocks) + merged * (merged + size["out_hidden_size"])


def _delta_net_blocks(config: Config) -> frozenset[int]:
    blocks, kinds = range(config.size("num_hidden_layers")), config.get("layer_types")
    if kinds is None:
        interval = config.size("full_attention_interval", default=4)
        return frozenset(block for block in blocks if (block + 1) % interval)
    if not isinstance(kinds, list) or len(kinds) != len(blocks) or any(kind not in (_LINEAR, _FULL) for kind in kinds):
        raise ValueError("its config.json has no valid `layer_types`")
    return frozenset(block for block in blocks if kinds[block] == _LINEAR)
