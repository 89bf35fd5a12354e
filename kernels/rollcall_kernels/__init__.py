"""Fused log-probabilities of a language model's head, usable from any trainer."""

from rollcall_kernels.api import UnsupportedInput, backend_for, linear_grpo_loss, linear_logp

__all__ = ["UnsupportedInput", "backend_for", "linear_grpo_loss", "linear_logp"]
