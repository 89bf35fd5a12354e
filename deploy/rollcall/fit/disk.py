"""Estimates what an `rl` job's checkpoints and export take on disk, in bytes. Samples and logs are left out."""

from __future__ import annotations

import math
from typing import NamedTuple

from rollcall.fit.lora import AdapterCounts
from rollcall.fit.model_shape import ModelShape
from rollcall.spec.eval_sets import eval_sets
from rollcall.spec.settings import RlSettings


class Disk(NamedTuple):
    kept: int  # when the job has ended
    peak: int  # while a checkpoint is written beside those that are kept

    @classmethod
    def of(cls, model: ModelShape, settings: RlSettings, precision: str) -> Disk:
        width = 4 if precision == "fp32" else 2
        adapters = AdapterCounts.of(model, settings.lora.rank) if settings.lora else None
        trained = adapters.total if adapters else model.parameters
        checkpoint = trained * (width + 12)  # Adam has fp32 weights and two moments
        export = model.parameters * width + (4 * adapters.exported if adapters else 0)
        export += 2 * model.carried_parameters  # as they came, which is in bf16
        saves = math.ceil(settings.steps / settings.save_interval) if settings.save_interval else 0
        has_best = bool(saves and eval_sets(settings) and 0 < (settings.eval.interval or 0) < settings.steps)
        most = settings.keep_checkpoints + has_best
        saves = max(saves, math.ceil(settings.steps / settings.eval.interval)) if has_best else saves
        kept = min(saves, most) * checkpoint + export * bool(settings.steps)
        return cls(kept, max(kept, min(saves, most + 1) * checkpoint))
