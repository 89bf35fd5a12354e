"""Triton kernels for RL training."""
