"""Defines the specs that build Megatron's layers from our modules."""

from __future__ import annotations

import functools
from typing import Any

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

from rollcall.spec.families import DeltaNet, Family
from rollcall_runner.training.model.attention import PackedAttention, PackedSelfAttention
from rollcall_runner.training.model.delta_net import GatedDeltaNet
from rollcall_runner.training.model.dispatch import GatheringMoELayer
from rollcall_runner.training.model.experts import GroupedExperts, ReplayingRouter, SigmoidRouter
from rollcall_runner.training.model.norms import BranchNorm, RMSNorm, ZeroCentredNorm


class _AttentionOrDeltaNet:
    """Builds whichever a block has. A module spec must name a class."""

    def __new__(cls, net: DeltaNet | None, layer_number: int, **options: Any) -> Any:
        if net and layer_number // 2 in net.blocks:
            return GatedDeltaNet(net=net, **options)
        return PackedSelfAttention(layer_number=layer_number, attn_mask_type=AttnMaskType.causal, **options)


def stack_spec(family: Family) -> ModuleSpec:
    norm, branch_norm = (ZeroCentredNorm, ZeroCentredNorm) if family.zero_centred_norms else (RMSNorm, BranchNorm)
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnParallelLinear,
        core_attention=PackedAttention,
        linear_proj=RowParallelLinear,
        q_layernorm=norm if family.qk_norm else None,
        k_layernorm=norm if family.qk_norm else None,
    )
    attention_layer = TransformerLayerSubmodules(
        input_layernorm=branch_norm,
        self_attention=ModuleSpec(_AttentionOrDeltaNet, params={"net": family.delta_net}, submodules=attention),
        self_attn_bda=get_bias_dropout_add,
    )
    mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    mlp_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=branch_norm,
        mlp=functools.partial(MLP.as_mlp_submodule, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )
    router: Any = ReplayingRouter
    if family.experts and family.experts.sigmoid:
        router = functools.partial(SigmoidRouter, family.experts.sigmoid, family.experts.are_normalised)
    shared = functools.partial(SharedExpertMLP, submodules=mlp)
    experts_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=branch_norm,
        mlp=functools.partial(
            GatheringMoELayer, submodules=MoESubmodules(experts=GroupedExperts, router=router, shared_experts=shared)
        ),
        mlp_bda=get_bias_dropout_add,
    )
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention_layer),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
        moe_layer=ModuleSpec(TransformerLayer, submodules=experts_layer),
        final_norm=norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)
