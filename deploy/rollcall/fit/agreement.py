"""Limits how far an engine's log-probs may be from the trainer's. A job and its gate judge by the same limit."""

from __future__ import annotations

import math

from rollcall.spec.settings import RlSettings


def gap_limit(settings: RlSettings) -> float:
    """Returns the largest mean difference a token, on samples of the current weights."""
    flags = [word.partition("=")[0].replace("_", "-") for word in settings.rollout.extra_args]
    if settings.top_p < 1 or settings.top_k or settings.bad_words or "--logprobs-mode" in flags:
        return math.inf  # the engine then reports another distribution on purpose
    return settings.max_logprob_gap / min(settings.temperature, 1)  # a low one magnifies the logits' rounding too
