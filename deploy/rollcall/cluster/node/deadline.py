"""Computes when a job must be told to save, so that its checkpoint is complete before Slurm's time limit."""

from __future__ import annotations

SHORTEST_LIMIT_MINUTES = 2  # Slurm may send its warning a whole minute early
REQUEUE_S = 10  # kept free at the end, to stop the runner and ask for the requeue
_BASE_WARNING_S = 90
_CHECKPOINT_PER_WEIGHT_BYTE = 7  # bf16 weights, their fp32 copy and Adam's two moments
_WRITE_BYTES_PER_S = 300e6  # one writer on a busy shared filesystem


def base_warning_s(limit_minutes: int) -> int:
    """Returns the notice that Slurm is asked to give. It shrinks with the limit, so that a short job makes progress."""
    return min(_BASE_WARNING_S, limit_minutes * 15)


def warning_s(limit_minutes: int, weight_bytes: int, step_s: float) -> float:
    """Returns the time needed to finish a slow step and save a checkpoint, up to half the limit."""
    needed = 1.5 * step_s + weight_bytes * _CHECKPOINT_PER_WEIGHT_BYTE / _WRITE_BYTES_PER_S
    return min(base_warning_s(limit_minutes) + needed, limit_minutes * 30)
