"""Defines the specs that build Megatron's layers from our modules, and a norm that takes sequence parallelism."""

from __future__ import annotations

import functools
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from rollcall.spec.families import Family
from rollcall_runner.training.model.attention import PackedAttention, PackedSelfAttention
from rollcall_runner.training.model.dispatch import GatheringMoELayer
from rollcall_runner.training.model.experts import GroupedExperts, ReplayingRouter, SigmoidRouter


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


def stack_spec(family: Family) -> ModuleSpec:
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnParallelLinear,
        core_attention=PackedAttention,
        linear_proj=RowParallelLinear,
        q_layernorm=RMSNorm if family.qk_norm else None,
        k_layernorm=RMSNorm if family.qk_norm else None,
    )
    attention_layer = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(
            PackedSelfAttention, params={"attn_mask_type": AttnMaskType.causal}, submodules=attention
        ),
        self_attn_bda=get_bias_dropout_add,
    )
    mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    mlp_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=RMSNorm,
        mlp=functools.partial(MLP.as_mlp_submodule, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )
    router: Any = ReplayingRouter
    if family.experts and family.experts.sigmoid:
        router = functools.partial(SigmoidRouter, family.experts.sigmoid, family.experts.are_normalised)
    shared = functools.partial(SharedExpertMLP, submodules=mlp)
    experts_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=RMSNorm,
        mlp=functools.partial(
            GatheringMoELayer, submodules=MoESubmodules(experts=GroupedExperts, router=router, shared_experts=shared)
        ),
        mlp_bda=get_bias_dropout_add,
    )
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention_layer),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
        moe_layer=ModuleSpec(TransformerLayer, submodules=experts_layer),
        final_norm=RMSNorm,
    )
    return ModuleSpec(HybridStack, submodules=layers)
