"""Judges the user's own loss by its signature: from its source before the queue, and as imported in the job."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from rollcall.fit.user_modules import Mistake, Read, from_disk
from rollcall.fit.user_rewards import Signature, read_signature
from rollcall.spec.algorithms import Objective
from rollcall.spec.settings import RlSettings
from rollcall.spec.typos import did_you_mean

OFFERED = (
    *("logprobs", "old_logprobs", "advantages", "rollout_logprobs", "reference_logprobs", "entropy", "sequences"),
    *("clip_low", "clip_high"),
)


def check_loss(settings: RlSettings, project: Path, read: Read = from_disk) -> None:
    if settings.loss and (signature := read_signature(settings.loss, project, read, part="loss")):
        check_signature(signature, settings.loss, settings.loss_args or {}, Objective.of(settings).has_reference)


def check_signature(signature: Signature, name: str, arguments: Collection[str], has_reference: bool) -> None:
    owner = f"{signature.place}: the loss `{name.split(':')[1]}`"
    named = [*signature.positional, *signature.keyword_only]
    if clash := [key for key in arguments if key in OFFERED]:
        raise Mistake(f"{owner} gets `{clash[0]}` from the job.", "Rename that one of `loss-args`.")
    if not signature.has_kwargs and (unknown := [key for key in arguments if key not in named]):
        cause = f"{owner} takes no `{unknown[0]}`.{did_you_mean(unknown[0], named)}"
        raise Mistake(cause, "Add it to the function's parameters, or correct `loss-args`.")
    if missing := [key for key in signature.required if key not in (*OFFERED, *arguments)]:
        cause = f"{owner} needs `{missing[0]}`.{did_you_mean(missing[0], OFFERED)}"
        raise Mistake(cause, f"Set it in `loss-args`, or name one of {', '.join(OFFERED)}.")
    if not {"logprobs", "entropy"} & {*named}:
        raise Mistake(f"{owner} takes nothing that has a gradient.", "Give it a parameter `logprobs`.")
    if "reference_logprobs" in signature.required and not has_reference:
        cause = f"{owner} needs `reference_logprobs`, but the starting model is kept only with `kl-coef`."
        raise Mistake(cause, "Set `kl-coef` above 0; 1e-30 adds nothing to your loss.")
