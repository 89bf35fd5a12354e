"""Computes fused log-probabilities of a language model's head, usable from any trainer."""

from rollcall_kernels.backends import backend_for
from rollcall_kernels.grpo import linear_grpo_loss
from rollcall_kernels.inputs import UnsupportedInput
from rollcall_kernels.logp import linear_logp

__all__ = ["UnsupportedInput", "backend_for", "linear_grpo_loss", "linear_logp"]
