"""Stops a job whose engine and trainer do not compute the same model."""

from __future__ import annotations

from rollcall.spec.settings import RlSettings
from rollcall_runner.runtime.errors import UpdateRefused


def check_gap(gap: float, settings: RlSettings, is_first_update: bool) -> None:
    """`gap` is the mean difference of their log-probs, on samples of the current weights."""
    flags = [word.partition("=")[0].replace("_", "-") for word in settings.rollout.extra_args]
    if settings.top_p < 1 or settings.top_k or settings.bad_words or "--logprobs-mode" in flags:
        return  # the engine then reports another distribution on purpose
    # A temperature below 1 magnifies the logits' rounding errors too.
    if gap <= (limit := settings.max_logprob_gap / min(settings.temperature, 1)):
        return
    if not is_first_update:
        cause = "They agreed at first, so new weights no longer reach the engine, or training has diverged: lower `lr`."
    elif flags:
        cause = "A flag in `rollout.extra-args` may change what vLLM computes: try without them."
    else:
        cause = "This vLLM may read the model's config or lay out its weights otherwise: see the engine's log."
    raise UpdateRefused(
        f"the engine's log-probs differ from the trainer's by {gap:.3f} a token, over the limit of {limit:.3g}, so no "
        f"update was made. {cause} To accept such a gap, raise `max-logprob-gap`."
    )
