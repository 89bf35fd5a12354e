"""Implements the experts and router of Megatron's MoE layer, with grouped GEMMs and routing replay."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.moe.router import TopKRouter
from torch.nn.functional import grouped_mm, silu


class GroupedExperts(torch.nn.Module):
    """Holds a rank's experts as two stacked weights, so that each projection is one GEMM however many there are."""

    def __init__(self, count: int, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._groups = pg_collection
        hidden, inner = config.hidden_size, config.moe_ffn_hidden_size
        self.gate_up = torch.nn.Parameter(torch.empty(count, 2 * inner, hidden, dtype=config.params_dtype))
        self.down = torch.nn.Parameter(torch.empty(count, hidden, inner, dtype=config.params_dtype))
        for weight in self.parameters():
            # False has Megatron reduce the gradient among the ranks that hold the same experts.
            weight.allreduce = config.expert_model_parallel_size == config.tensor_model_parallel_size == 1  # type: ignore[attr-defined]

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor, probs: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Applies the experts to `tokens`, which are sorted by expert, with `counts` of them for each."""
        if not len(tokens):  # the other ranks still wait for this one's gradients
            return tokens * probs[:, None].to(tokens.dtype), None
        ends = counts.cumsum(0).to(tokens.device, torch.int32)
        gate_up = grouped_mm(tokens, self.gate_up.transpose(1, 2), offs=ends)
        if tokens.is_cuda:
            inner = weighted_bias_swiglu_impl(gate_up, None, probs[:, None])
        else:
            gate, up = gate_up.chunk(2, dim=-1)
            inner = silu(gate) * up * probs[:, None].to(tokens.dtype)
        return grouped_mm(inner, self.down.transpose(1, 2), offs=ends), None

    def sharded_state_dict(self, prefix: str = "", *_: Any, **__: Any) -> dict[str, ShardedTensor]:
        shard, replica = (0, self._groups.ep.rank(), self._groups.ep.size()), (0, 0, self._groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(prefix + name, weight, shard, replica_id=replica)
            for name, weight in self.named_parameters()
        }


class ReplayingRouter(TopKRouter):
    """Replays an engine's routes. They travel with the micro-batch, so pipelining and recompute need no queue."""

    def routing(self, logits: torch.Tensor, *, packed_seq_params: Any, **options: Any) -> Any:
        if packed_seq_params.routes is None:
            return super().routing(logits, packed_seq_params=packed_seq_params, **options)
        logits = logits.flatten(0, -2)
        block = (self.layer_number - 1) // 2
        chosen = packed_seq_params.routes[:, block].chunk(self.tp_group.size())[self.tp_group.rank()].long()
        if self.config.moe_router_pre_softmax:
            weights = logits.softmax(-1).gather(1, chosen)
        else:
            weights = logits.gather(1, chosen).softmax(-1)
        routing_map = torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True)
        return torch.zeros_like(logits).scatter(1, chosen, weights), routing_map
