"""Stops a job whose engine and trainer do not compute the same model."""

from __future__ import annotations

from rollcall.fit.agreement import gap_limit
from rollcall.spec.settings import RlSettings
from rollcall_runner.runtime.errors import UpdateRefused


def check_gap(gap: float, settings: RlSettings, is_first_update: bool) -> None:
    """`gap` is the mean difference of their log-probs, on samples of the current weights."""
    if gap <= (limit := gap_limit(settings)):
        return
    if not is_first_update:
        cause = "They agreed at first, so new weights no longer reach the engine, or training has diverged: lower `lr`."
    elif settings.rollout.extra_args:
        cause = "A flag in `rollout.extra-args` may change what vLLM computes: try without them."
    else:
        cause = "This vLLM may read the model's config or lay out its weights otherwise: see the engine's log."
    raise UpdateRefused(
        f"the engine's log-probs differ from the trainer's by {gap:.3f} a token, over the limit of {limit:.3g}, so no "
        f"update was made. {cause} To accept such a gap, raise `max-logprob-gap`."
    )
