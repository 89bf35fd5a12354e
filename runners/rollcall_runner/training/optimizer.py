"""Megatron's gradient buffers and its distributed Adam, with fp32 master weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection


@dataclass(frozen=True)
class Optimization:
    lr: float
    weight_decay: float
    max_grad_norm: float
    grad_dtype: str


def with_optimizer(model: Any, settings: Optimization, groups: ProcessGroupCollection) -> tuple[Any, Any]:
    """The wrapped model and its optimizer. Load the weights first: the master copies are taken now."""
    config = model.config
    buffers = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=settings.grad_dtype == "fp32"
    )
    wrapped = DistributedDataParallel(config, buffers, model, pg_collection=groups)
    config.finalize_model_grads_func = finalize_model_grads
    adam = OptimizerConfig(
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        clip_grad=settings.max_grad_norm,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=True,
    )
    optimizer = get_megatron_optimizer(adam, [wrapped], use_gloo_process_groups=False, pg_collection=groups)
    for group in optimizer.param_groups:
        group["fused"] = True  # without Transformer Engine, Megatron takes PyTorch's Adam at its slow default
    return wrapped, optimizer
