"""An entry's image has a release of vLLM that runs its model and, for training, one that Rollcall supports."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, WARNING, Problem
from rollcall.fit.dynamo_limits import DYNAMO
from rollcall.registry.reference import InvalidImageError, parse_image
from rollcall.spec.releases import DEFAULT_OVERLAY, SUPPORTED, release_of_image
from rollcall.sweep.fit import model_config

SEVERITY = WARNING
WHY = "The runner reaches into vLLM and trains on the image's PyTorch, and a mismatch shows only after the queue."

_USE = f"Use `vllm/vllm-openai` at {SUPPORTED}"


def check(context: Context) -> Iterator[Problem]:
    yield from _unsupported_for_training(context)
    yield from _too_old_for_the_model(context)


def _too_old_for_the_model(context: Context) -> Iterator[Problem]:
    """Reports an image whose vLLM is too old for the entry's model."""
    entries = dict.fromkeys(
        point.entry
        for point in context.points
        if point.entry.framework in ("vllm", DYNAMO)
        and point.scenario.kind != "sft"
        # A script may install another vLLM, and the embedded engine needs none.
        and not (point.setting("script") or point.setting("rollout.engine") == "embedded")
    )
    may_fetch = context.submitting and context.may_ask_hub
    for entry in entries:
        release = release_of_image(entry.image or "")
        if entry.model and release.version and context.project.uses_container(entry):
            config = model_config(context.project.root, entry.model, context.resolved, may_fetch) or {}
            if refusal := release.model_refusal(config.get("model_type")):
                cause, fix = refusal
                yield Problem(entry.place_of("image"), f"model {entry.model}: {cause}", fix, severity=BLOCKING)


def _unsupported_for_training(context: Context) -> Iterator[Problem]:
    training = {(point.entry.key, point.entry.image) for point in context.points if point.scenario.is_training}
    for entry in (entry for entry in context.entries_with_images() if (entry.key, entry.image) in training):
        try:
            parse_image(entry.image)
        except InvalidImageError:  # `image-public` tells
            continue
        release, place, has = release_of_image(entry.image), entry.place_of("image"), context.project.tree.read
        if release.fault:
            yield Problem(place, f"`{entry.image}` {release.fault}.", f"{_USE}.", severity=BLOCKING)
        elif not release.is_supported:
            fix = f"{_USE}, or try a short job first and waive this."
            yield Problem(place, f"Rollcall is not known to train in `{entry.image}`.", fix)
        elif has(f"images/{DEFAULT_OVERLAY}") and not has(f"images/{release.overlay}"):
            message = f"`{entry.image}` does not get the project's images/{DEFAULT_OVERLAY}, which is for older images."
            yield Problem(place, message, f"Copy Rollcall's images/{release.overlay}, and add your packages to it.")
