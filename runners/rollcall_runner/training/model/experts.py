"""Implements the experts and router of Megatron's MoE layer, with grouped GEMMs and routing replay."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.moe.router import TopKRouter
from torch.nn.functional import grouped_mm, silu

from rollcall.spec.families import SigmoidRouting
from rollcall_runner.training.gpu.experts import GroupedLinear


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
        self.adapters = torch.nn.ModuleDict()  # LoRA's, by the weight's name
        self.gradient_accumulation_fusion = False  # as Megatron's linear layers name it

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor, probs: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Applies the experts to `tokens`, which are sorted by expert, with `counts` of them for each."""
        if not len(tokens):  # the other ranks still wait for this one's gradients
            return tokens * probs[:, None].to(tokens.dtype), None
        ends = counts.cumsum(0).to(tokens.device, torch.int32)
        gate_up = self._projected("gate_up", tokens, ends)
        if tokens.is_cuda:
            inner = weighted_bias_swiglu_impl(gate_up, None, probs[:, None])
        else:
            gate, up = gate_up.chunk(2, dim=-1)
            inner = silu(gate) * up * probs[:, None].to(tokens.dtype)
        return self._projected("down", inner, ends), None

    def _projected(self, name: str, tokens: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        if (weight := getattr(self, name)).requires_grad and self.gradient_accumulation_fusion:
            return GroupedLinear.apply(tokens, weight, ends)
        outputs = grouped_mm(tokens, weight.transpose(1, 2), offs=ends)
        return self.adapters[name](outputs, tokens, ends) if self.adapters else outputs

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
        chosen = _replayed(self, packed_seq_params.routes)
        if self.config.moe_router_pre_softmax:
            weights = logits.softmax(-1).gather(1, chosen)
        else:
            weights = logits.gather(1, chosen).softmax(-1)
        return _spread(logits, chosen, weights)


class SigmoidRouter(TopKRouter):
    """Routes as GLM-4.5 does. The bias balanced the experts in pre-training, and stays as it is."""

    choice_bias: torch.Tensor

    def __init__(self, routing: SigmoidRouting, normalises: bool, **options: Any) -> None:
        super().__init__(**options)
        self._routing, self._normalises = routing, normalises
        self.register_buffer("choice_bias", torch.empty(self.num_experts, dtype=torch.float32))

    def routing(self, logits: torch.Tensor, *, packed_seq_params: Any, **_: Any) -> Any:
        scores, routes = logits.flatten(0, -2).sigmoid(), packed_seq_params.routes
        chosen = self._choose(scores.detach() + self.choice_bias) if routes is None else _replayed(self, routes)
        weights = scores.gather(1, chosen)
        if self._normalises:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return _spread(scores, chosen, weights * self._routing.scale)

    def _choose(self, merits: torch.Tensor) -> torch.Tensor:
        if self._routing.groups > 1:  # a group's merit is that of its best two experts
            grouped = merits.unflatten(1, (self._routing.groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(self._routing.groups_per_token).indices
            penalties = grouped.new_full(grouped.shape[:2], -torch.inf).scatter(1, best, 0)
            merits = (grouped + penalties[..., None]).flatten(1)
        return merits.topk(self.topk).indices


def _replayed(router: Any, routes: torch.Tensor) -> torch.Tensor:
    block, group = (router.layer_number - 1) // 2, router.tp_group
    return routes[:, block].chunk(group.size())[group.rank()].long()


def _spread(like: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives each token's weight for every expert, and whether it goes there."""
    routing_map = torch.zeros_like(like, dtype=torch.bool).scatter(1, chosen, True)
    return torch.zeros_like(like).scatter(1, chosen, weights), routing_map
