"""Implements Megatron's all-to-all dispatch to the experts, with gathers in place of its scatter-adds.

Without Transformer Engine it sums a token's experts by atomic additions in bf16: slow, inexact and unrepeatable.
"""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch.nn.functional import embedding_bag

from rollcall_runner.training.gpu.experts import sum_rows


class GatheringMoELayer(MoELayer):
    def __init__(self, *arguments: Any, pg_collection: Any, **options: Any) -> None:
        super().__init__(*arguments, pg_collection=pg_collection, **options)
        self.token_dispatcher = _Dispatcher(
            self.num_local_experts, self.local_expert_indices, self.config, pg_collection
        )


class _Dispatcher(MoEAlltoAllTokenDispatcher):
    def dispatch_preprocess(self, hidden_states: torch.Tensor, routing_map: torch.Tensor, probs: torch.Tensor) -> Any:
        self.hidden_shape, tokens = hidden_states.shape, len(routing_map)
        self.tokens_per_expert = self._maybe_dtoh_and_synchronize("before_permutation_1", self.preprocess(routing_map))
        cells = routing_map.T.flatten().nonzero_static(size=tokens * self.config.moe_router_topk)[:, 0]
        self._token_of_row = cells % tokens
        self._rows_of_token = self._token_of_row.argsort(stable=True).view(tokens, -1)
        spread = _Spread.apply(hidden_states.view(tokens, -1), self._token_of_row, self._rows_of_token)
        return spread, probs.T.flatten().gather(0, cells)

    def dispatch_postprocess(self, tokens: torch.Tensor, probs: torch.Tensor) -> Any:
        if self.ep_size > 1:
            return super().dispatch_postprocess(tokens, probs)
        return tokens, self._maybe_dtoh_and_synchronize("before_permutation_2", self.tokens_per_expert), probs

    def combine_preprocess(self, outputs: torch.Tensor) -> torch.Tensor:
        """Prepares the experts' outputs for combining. With one rank, the rows are in the experts' order already."""
        return super().combine_preprocess(outputs) if self.ep_size > 1 else outputs

    def combine_postprocess(self, outputs: torch.Tensor) -> torch.Tensor:
        return _Collect.apply(outputs, self._token_of_row, self._rows_of_token).view(self.hidden_shape)


class _Spread(torch.autograd.Function):
    """Copies each token to its experts' rows. It and `_Collect` are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, token_of_row: torch.Tensor, rows_of_token: torch.Tensor) -> Any:
        ctx.save_for_backward(token_of_row, rows_of_token)
        return tokens.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Collect.apply(gradient, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, token_of_row: torch.Tensor, rows_of_token: torch.Tensor) -> Any:
        ctx.save_for_backward(token_of_row, rows_of_token)
        return (
            sum_rows(rows, rows_of_token) if rows.is_cuda else embedding_bag(rows_of_token, rows.detach(), mode="sum")
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Spread.apply(gradient, *ctx.saved_tensors), None, None
