"""Implements norms that take sequence parallelism."""

from __future__ import annotations

from typing import Any

import torch

from rollcall_runner.training.gpu.residual_norm import NormAndResidual
from rollcall_runner.training.model.fusing import fused


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class BranchNorm(RMSNorm):
    """Begins a residual branch, and hands Megatron's layer the residual too."""

    returns_residual = True

    def forward(self, x: torch.Tensor) -> Any:
        if x.is_cuda and x.dtype != torch.float32 and x.requires_grad:
            return NormAndResidual.apply(x, self.weight, self.eps)
        return super().forward(x), x


class ZeroCentredNorm(RMSNorm):
    """Scales by 1 + weight. The sum is taken in fp32, since bf16 would round most of the weight away."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return fused(_zero_centred, [x], self.weight, self.eps)


def _zero_centred(states: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(states.float(), weight.shape, 1 + weight.float(), eps).to(states.dtype)
