"""Defines the timed implementations, each a function from (hidden, weight, targets) to log-probs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rollcall_kernels import linear_logp

Logp = Callable[[Tensor, Tensor, Tensor], Tensor]


def eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return (hidden @ weight.T).float().log_softmax(1).gather(1, targets[:, None])[:, 0]


def _cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


def _compiled() -> Logp:
    # Each shape gets a graph. It uses cross_entropy, whose backward pass Inductor fuses better than a gather's.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(_cross_entropy, dynamic=False)


def _liger() -> Logp:
    import cutlass.cute  # noqa: F401  Liger's fast path needs it
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    return lambda *inputs: -LigerFusedLinearScaledCrossEntropyFunction.apply(*inputs)


def _cut_cross_entropy() -> Logp:
    from cut_cross_entropy import linear_cross_entropy

    # Its filter drops small terms of the gradient, which no other contender may do.
    return lambda *inputs: -linear_cross_entropy(*inputs, reduction="none", filter_eps=None)


def _verl() -> Logp:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return lambda *inputs: linear_cross_entropy(*inputs, 1.0, "none")[0]


def _rl_kernel() -> Logp:
    from rl_engine.kernels.ops.triton.loss.linear_logp import TritonLinearLogpOp

    return TritonLinearLogpOp()


OURS: dict[str, Logp] = {"fast": partial(linear_logp, mode="fast"), "lean": partial(linear_logp, mode="lean")}
# Each loader raises ImportError where its package is missing.
PEERS: dict[str, Callable[[], Logp]] = {
    "torch.compile": _compiled,
    "eager": lambda: eager,
    "Liger": _liger,
    "verl": _verl,
    "cut-cross-entropy": _cut_cross_entropy,
    "RL-Kernel": _rl_kernel,
}
