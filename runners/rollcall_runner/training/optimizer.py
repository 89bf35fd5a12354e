"""Megatron's gradient buffers and its distributed Adam, with fp32 master weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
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
    # PyTorch would make Adam's state at the first update, but Megatron cannot save or load an optimizer without it.
    for part in optimizer.chained_optimizers:
        part.init_state_fn(part.optimizer, adam)
    _give_each_parameter_its_own_step(optimizer)
    return wrapped, optimizer


def load_optimizer_state(optimizer: Any, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    _give_each_parameter_its_own_step(optimizer)


def _give_each_parameter_its_own_step(optimizer: Any) -> None:
    """Megatron's load leaves them one shared counter, which PyTorch would then advance once for each."""
    for part in optimizer.chained_optimizers:
        for parameter, state in part.optimizer.state.items():
            state["step"] = torch.tensor(float(state.get("step", 0)), device=parameter.device)
