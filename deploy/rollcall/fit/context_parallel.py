"""Holds the rules of context parallelism that the trainer and the memory estimate share."""

from __future__ import annotations

import math

from rollcall.fit.model_shape import ModelShape
from rollcall.spec.algorithms import Objective
from rollcall.spec.settings import RlSettings


def keeps_samples_whole(settings: RlSettings) -> bool:
    """Says whether a token's loss may depend on the others of its sample, which one rank must then compute."""
    return Objective.of(settings).algorithm.ratio == "sequence" or bool(settings.loss)


def most_loss_rows(settings: RlSettings, tokens: float) -> float:
    """Bounds the trained tokens whose loss one rank computes, where it holds `tokens` of a micro-batch."""
    surplus = settings.max_response_len * keeps_samples_whole(settings)
    return min(tokens + surplus, tokens * settings.cp)


def exchanged_numbers(model: ModelShape, settings: RlSettings) -> int:
    """Counts what attention keeps in addition, per token and block: its output twice, and repeated keys and values."""
    if settings.cp == 1:
        return 0
    copies = settings.cp // math.gcd(settings.cp, max(model.kv_heads // settings.tp, 1))
    return (model.heads + 2 * (copies - 1) * model.kv_heads) * model.head_size
