"""Estimates what an `rl` job's checkpoints and export take on disk, in bytes. Samples and logs are left out."""

from __future__ import annotations

import math
from typing import NamedTuple

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.settings import RlSettings

_KEPT_CHECKPOINTS = 2


class Disk(NamedTuple):
    kept: int  # when the job has ended
    peak: int  # while a checkpoint is written beside those that are kept

    @classmethod
    def of(cls, model: ModelShape, settings: RlSettings, precision: str) -> Disk:
        weights = model.parameters * (4 if precision == "fp32" else 2)
        checkpoint = weights + 12 * model.parameters  # Adam has fp32 weights and two moments
        saves = math.ceil(settings.steps / settings.save_interval) if settings.save_interval else 0
        kept = min(saves, _KEPT_CHECKPOINTS) * checkpoint + weights
        return cls(kept, max(kept, min(saves, _KEPT_CHECKPOINTS + 1) * checkpoint))
