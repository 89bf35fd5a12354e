"""Implements LoRA's layers: a frozen weight W beside two trained factors, which together act as W + scale · B A."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, pad

_ALIGNED_RANK = 8  # a grouped GEMM wants rows of a multiple of 16 bytes


class Adapter(torch.nn.Module):
    """Holds the factors of a weight that may join several projections, each with its own rows of A."""

    def __init__(self, weight: Tensor, rank: int, scale: float, projections: int = 1) -> None:
        super().__init__()
        *experts, outputs, inputs = weight.shape
        self.lora_A = torch.nn.Parameter(weight.new_empty(*experts, projections * rank, inputs))
        self.lora_B = torch.nn.Parameter(weight.new_empty(*experts, outputs, rank))
        self.scale, self.is_on = scale, True


class ExpertAdapter(Adapter):
    """Adapts a stack of experts. An expert's gate and up projection share one A, as in PEFT."""

    def __init__(self, weight: Any, rank: int, scale: float) -> None:
        super().__init__(weight, rank, scale)
        for factor in self.parameters():
            factor.allreduce = weight.allreduce  # type: ignore[attr-defined]

    def forward(self, outputs: Tensor, tokens: Tensor, ends: Tensor) -> Tensor:
        """Adds its share to the frozen experts' `outputs` for `tokens`."""
        if not self.is_on:
            return outputs
        a: Tensor = self.lora_A
        b: Tensor = self.lora_B
        if spare := -b.shape[2] % _ALIGNED_RANK:
            a, b = pad(a, (0, 0, 0, spare)), pad(b, (0, spare))
        low = grouped_mm(tokens, a.transpose(1, 2), offs=ends)
        return outputs.add(grouped_mm(low, b.transpose(1, 2), offs=ends), alpha=self.scale)


class AdaptedLinear(Adapter):
    """Takes the place of one of Megatron's linear layers. Tensor parallelism cuts its weight's dimension `split`."""

    own_rows: Tensor  # [outputs, projections, 1], which is 1 where a row is of that projection

    def __init__(self, frozen: Any, split: int, own_rows: Tensor, rank: int, scale: float, is_gated: bool) -> None:
        super().__init__(frozen.weight, rank, scale, own_rows.shape[1])
        self.weight, self.bias, self._group = frozen.weight, frozen.bias, frozen.tp_group
        self.register_buffer("own_rows", own_rows, persistent=False)
        self._split, self._is_gated = split, is_gated
        sharded, copied = (self.lora_A, self.lora_B) if split else (self.lora_B, self.lora_A)
        set_tensor_model_parallel_attributes(sharded, True, split, 1)
        copied.sequence_parallel = True  # type: ignore[attr-defined]  # Megatron then sums the ranks' gradients

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        is_parallel, tokens = self._group.size() > 1, inputs.flatten(0, -2)
        gathers = self._group if is_parallel and not self._split else None
        if self.is_on:
            b = (self.lora_B[:, None] * self.own_rows).flatten(1) if self.own_rows.shape[1] > 1 else self.lora_B
            outputs = _Adapted.apply(tokens, self.weight, self.lora_A, b, self.scale, gathers)
        else:
            outputs = linear(_gathered(tokens, gathers), self.weight)
        if is_parallel and self._split:
            outputs = reduce_scatter_to_sequence_parallel_region(outputs, group=self._group)
        return (outputs if self.bias is None else outputs + self.bias)[:, None], None

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """Lays out B's rows as a checkpoint of the whole model has the weight's."""
        state = make_sharded_tensors_for_checkpoint(
            {"lora_A": self.lora_A, "lora_B": self.lora_B},
            prefix,
            {"lora_A": 1} if self._split else {"lora_B": 0},
            sharded_offsets,
            tp_group=self._group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        if self._is_gated:
            state[f"{prefix}lora_B"] = apply_swiglu_sharded_factory(state[f"{prefix}lora_B"], sharded_offsets)
        return state


class _Adapted(torch.autograd.Function):
    """Has the frozen weight's GEMM accumulate onto the adapter's output.

    The sum is then rounded once. Added afterwards in bf16, a small output would be lost, and cost another pass over
    the activations. With a `group`, each rank has a part of the tokens, and keeps only that for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float, group: Any) -> Tensor:
        low = _gathered(tokens @ a.T, group)
        ctx.save_for_backward(tokens, weight, a, b, low)
        ctx.scale, ctx.group = scale, group
        return (low @ b.T).addmm_(_gathered(tokens, group), weight.T, beta=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight, a, b, low = ctx.saved_tensors
        of_low = gradient @ b
        if len(gradient) > 2 * len(weight):  # merging then moves fewer bytes, and rounds as full tuning's weights do
            of_tokens = gradient @ torch.addmm(weight, b, a, alpha=ctx.scale)
        else:
            of_tokens = (of_low @ a).addmm_(gradient, weight, beta=ctx.scale)
        if ctx.group:
            of_tokens = reduce_scatter_to_sequence_parallel_region(of_tokens, group=ctx.group)
            of_low = reduce_scatter_to_sequence_parallel_region(of_low, group=ctx.group)
        return of_tokens, None, (of_low.T @ tokens).mul_(ctx.scale), (gradient.T @ low).mul_(ctx.scale), None, None


def _gathered(tokens: Tensor, group: Any) -> Tensor:
    return gather_from_sequence_parallel_region(tokens, group=group) if group else tokens
