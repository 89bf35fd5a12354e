"""Gives each step its learning rate."""

from __future__ import annotations

import math

from rollcall.spec.settings import RlSettings


def learning_rate(settings: RlSettings, steps_done: int) -> float:
    """Returns the next step's rate. It depends on no state and not on `steps`, so it survives a resume or more steps.

    As in transformers' and verl's schedules, a warm-up's first step has a rate of 0.
    """
    schedule = settings.lr_schedule
    if steps_done < schedule.warm_up:
        return settings.lr * steps_done / schedule.warm_up
    if schedule.decay == "none" or not schedule.steps:
        return settings.lr
    if steps_done >= schedule.steps:
        return schedule.min_lr
    progress = (steps_done - schedule.warm_up) / (schedule.steps - schedule.warm_up)
    left = 1 - progress if schedule.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return schedule.min_lr + (settings.lr - schedule.min_lr) * left
