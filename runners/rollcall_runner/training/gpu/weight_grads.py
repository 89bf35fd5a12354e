"""Has linear layers and the embedding add their gradients straight to Megatron's buffer, in place of a second pass.

Megatron calls Apex's extension for the former by name, so `_add` takes that name.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import VocabParallelEmbedding, layers
from torch import Tensor

from rollcall_kernels.triton_rows import add_target_grads

_COLUMNS = 1024


def accumulate_in_gemms(module: torch.nn.Module) -> None:
    """Call it once the parameters have their `main_grad`."""
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add, wgrad_gemm_accum_fp16=_add)
    for layer in module.modules():
        if hasattr(layer, "gradient_accumulation_fusion"):
            vars(layer)["gradient_accumulation_fusion"] = True
        if isinstance(layer, VocabParallelEmbedding) and layer.tp_group.size() == 1 and layer.weight.requires_grad:
            vars(layer)["forward"] = functools.partial(Embedded.apply, layer.weight)


class Embedded(torch.autograd.Function):
    """Adds to the rows of the tokens that occur. Megatron's own kernel for this takes only small micro-batches."""

    @staticmethod
    def forward(ctx: Any, weight: Any, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.total = weight.main_grad
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        (ids, order), width = ctx.saved_tensors[0].flatten().sort(stable=True), gradient.shape[-1]
        ones, grid = torch.ones_like(ids, dtype=torch.float32), (len(ids), -(-width // _COLUMNS))
        add_target_grads[grid](gradient.contiguous(), ones, ids, order, ctx.total, len(ids), width, _COLUMNS, 4)
        return None, None


def _add(inputs: Tensor, gradient: Tensor, total: Tensor) -> None:
    inputs, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
    if total.dtype == inputs.dtype:
        total.addmm_(gradient.T, inputs)
    else:
        torch.addmm(total, gradient.T, inputs, out_dtype=total.dtype, out=total)
