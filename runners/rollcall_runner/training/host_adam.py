"""Runs Adam on the host, in 12 bytes a parameter: the fp32 weights and two moments, none of them pinned.

Megatron's `HybridDeviceOptimizer` also keeps pinned gradients, copies the weights of every replica before it shards
them, and copies them again at each load. Megatron names that class, so this one takes its name.
"""

from __future__ import annotations

from typing import Any

import megatron.core.optimizer
import torch
from megatron.core.optimizer import distrib_optimizer
from torch.optim.adamw import adamw

from rollcall.fit.memory import HOST_ADAM_CHUNK

MASTER = "master_param"  # Megatron's key in a parameter's state


class HostAdam(torch.optim.Optimizer):
    """Updates parameters on any device from a state on the host, which its owner fills before the first step."""

    def __init__(self, params: Any, lr: float, weight_decay: float, betas: tuple[float, float], eps: float, **_: Any):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                whole = parameter, parameter.decoupled_grad, state[MASTER], state["exp_avg"], state["exp_avg_sq"]
                for chunks in zip(*(tensor.split(HOST_ADAM_CHUNK) for tensor in whole), strict=True):
                    _update(group, state["step"], *chunks)
                state["step"] += 1

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state as it is. PyTorch would give it the parameters' device and type."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                self.state[parameter] = state_dict["state"][index]

    def _sync_hdo_state_to_sub_optimizers(self) -> None:
        """Does nothing. Megatron calls it after a load."""


def _update(group: dict[str, Any], steps_done: torch.Tensor, *chunks: torch.Tensor) -> None:
    """Updates one chunk of a parameter, through a pinned block that PyTorch's cache hands out again for the next."""
    weights, gradient, master, mean, square = chunks
    staged = torch.empty(len(master), pin_memory=weights.is_cuda).copy_(gradient.float())
    options = {name: group[name] for name in ("lr", "weight_decay", "eps")}
    options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    options |= {"fused": True, "amsgrad": False, "maximize": False}
    adamw([master], [staged], [mean], [square], [], [steps_done.clone()], **options)
    weights.copy_(staged.view(weights.dtype)[: len(master)].copy_(master))


def install() -> None:
    for module in (megatron.core.optimizer, distrib_optimizer):
        module.HybridDeviceOptimizer = HostAdam
