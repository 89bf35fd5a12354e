"""Our own norm and attention for Megatron's layers, which take packed sequences only with Transformer Engine."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from rollcall_runner.training.experts import GroupedExperts, ReplayingRouter


@dataclass
class Packing(PackedSeqParams):
    """Where each token of a packed micro-batch belongs. Megatron hands it to every attention layer."""

    cos: Any = None  # [tokens, 1, head size], as is sin
    sin: Any = None
    padded_rows: Any = None  # each token's row in a [sequences * longest] grid
    routes: Any = None  # the experts to replay: [tokens, blocks, top k]

    @classmethod
    def of(cls, lengths: list[int], routes: torch.Tensor | None, rope: torch.nn.Module, like: torch.Tensor) -> Packing:
        longest = max(lengths)
        sizes = torch.tensor([0, *lengths])
        padded_rows = (torch.arange(longest) < sizes[1:, None]).flatten().nonzero()[:, 0].to(like.device)
        cos, sin = rope(like, (padded_rows % longest)[None])
        starts = sizes.cumsum(0).to(like.device, torch.int32)
        return cls(
            qkv_format="thd",
            cu_seqlens_q=starts,
            cu_seqlens_kv=starts,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
            cos=cos[0, :, None],
            sin=sin[0, :, None],
            padded_rows=padded_rows,
            routes=routes,
        )


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(torch.nn.Module):
    """RoPE and causal attention on [tokens, heads, head size], each sequence by itself."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: Packing,
        **__: Any,
    ) -> Any:
        packing = packed_seq_params
        query, key = _rotate(query, packing), _rotate(key, packing)
        if query.is_cuda and query.dtype != torch.float32:
            starts, longest = packing.cu_seqlens_q, packing.max_seqlen_q
            return varlen_attn(query, key, value, starts, starts, longest, longest, window_size=(-1, 0))
        # Flash attention needs a GPU and 16 bits. Padding follows each sequence, so the causal mask hides it.
        padded = [_pad(states, packing) for states in (query, key, value)]
        output = scaled_dot_product_attention(padded[0], padded[1], padded[2], is_causal=True, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, packing.padded_rows)


def _rotate(states: torch.Tensor, packing: Packing) -> torch.Tensor:
    first, second = states.chunk(2, dim=-1)
    return torch.addcmul(states * packing.cos, torch.cat((-second, first), dim=-1), packing.sin)


def _pad(states: torch.Tensor, packing: Packing) -> torch.Tensor:
    sequences, longest = len(packing.cu_seqlens_q) - 1, packing.max_seqlen_q
    grid = states.new_zeros(sequences * longest, *states.shape[1:]).index_copy(0, packing.padded_rows, states)
    return grid.unflatten(0, (sequences, longest)).transpose(1, 2)


def stack_spec(qk_norm: bool) -> ModuleSpec:
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnParallelLinear,
        core_attention=PackedAttention,
        linear_proj=RowParallelLinear,
        q_layernorm=RMSNorm if qk_norm else None,
        k_layernorm=RMSNorm if qk_norm else None,
    )
    attention_layer = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(SelfAttention, params={"attn_mask_type": AttnMaskType.causal}, submodules=attention),
        self_attn_bda=get_bias_dropout_add,
    )
    mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    mlp_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=RMSNorm,
        mlp=functools.partial(MLP.as_mlp_submodule, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )
    experts_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=RMSNorm,
        mlp=functools.partial(MoELayer, submodules=MoESubmodules(experts=GroupedExperts, router=ReplayingRouter)),
        mlp_bda=get_bias_dropout_add,
    )
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention_layer),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
        moe_layer=ModuleSpec(TransformerLayer, submodules=experts_layer),
        final_norm=RMSNorm,
    )
    return ModuleSpec(HybridStack, submodules=layers)
