"""Has each linear layer's GEMM add its weight's gradient to Megatron's buffer, in place of a second pass.

Megatron calls Apex's extension for this by name, so these two functions take that name.
"""

from __future__ import annotations

from types import SimpleNamespace

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor


def accumulate_in_gemms(module: torch.nn.Module) -> None:
    """Call it once the parameters have their `main_grad`."""
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add, wgrad_gemm_accum_fp16=_add)
    for layer in module.modules():
        if hasattr(layer, "gradient_accumulation_fusion"):
            vars(layer)["gradient_accumulation_fusion"] = True


def _add(inputs: Tensor, gradient: Tensor, total: Tensor) -> None:
    inputs, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
    if total.dtype == inputs.dtype:
        total.addmm_(gradient.T, inputs)
    else:
        torch.addmm(total, gradient.T, inputs, out_dtype=total.dtype, out=total)
