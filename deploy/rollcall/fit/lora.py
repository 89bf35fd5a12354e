"""Counts the parameters of LoRA's adapters."""

from __future__ import annotations

from typing import NamedTuple

from rollcall.fit.model_shape import ModelShape

MERGE_CHUNK = 2**24  # weights that a sync merges at once


class AdapterCounts(NamedTuple):
    dense: float  # of all blocks, on one `tp` rank, but for those of routed experts
    block_experts: int  # of one block's routed experts
    total: int
    exported: int  # PEFT's file may have an expert's shared A twice

    @classmethod
    def of(cls, model: ModelShape, rank: int, tp: int = 1) -> AdapterCounts:
        """The factor on a projection's side of the residual stream is whole on each `tp` rank."""
        net, plain_blocks = model.family.delta_net, model.layers - model.expert_blocks
        mlps = plain_blocks + model.expert_blocks * bool(model.shared_inner)
        copied = model.hidden * (4 * model.attention_blocks + 5 * (model.layers - model.attention_blocks) + 3 * mlps)
        sharded = model.attention_blocks * (model.qkv_width + model.heads * model.head_size)
        sharded += len(net.blocks) * (net.width + net.value_width) if net else 0
        sharded += 3 * (plain_blocks * model.dense_inner + model.expert_blocks * model.shared_inner)
        block_experts = rank * model.experts * (2 * model.hidden + 3 * model.inner)
        total = rank * (copied + sharded) + model.expert_blocks * block_experts
        twice = rank * model.expert_blocks * model.experts * model.hidden
        return cls(rank * (copied + sharded / tp), block_experts, total, total + twice)
