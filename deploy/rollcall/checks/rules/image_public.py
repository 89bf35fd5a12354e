"""Each image names a public registry."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, Problem
from rollcall.registry.reference import InvalidImageError, allowed_registries, parse_image

SEVERITY = BLOCKING
WHY = "Nobody can repeat a result whose image lives on one disk or behind a login."

_USE_PUBLIC = "Name an image on Docker Hub, nvcr.io, ghcr.io or quay.io, such as `vllm/vllm-openai:v0.26.0`."


def check(context: Context) -> Iterator[Problem]:
    project = context.project
    allowed = allowed_registries(project.policy.registries)
    for entry in context.entries_with_images():
        place = entry.place_of("image")
        try:
            image = parse_image(entry.image)
        except InvalidImageError as error:
            corrected = _corrected(entry.image)
            fix = f"Write `{corrected}`." if corrected else _USE_PUBLIC
            yield Problem(place, f"the image `{entry.image}` {error}.", fix, corrected)
            continue
        if image.registry not in allowed and not project.policy_file.problems:  # else its list may be unread
            fix = (
                f"{_USE_PUBLIC} If that host is public, add it to `registries` in {project.policy_file.document.path}."
            )
            yield Problem(place, f"`{image.registry}` is not a public registry that the policy knows.", fix)


def _corrected(text: str) -> str | None:
    """Returns the reference without a scheme, spaces or capitals in its name, if that makes it valid."""
    name, colon, tag = re.sub(r"^(docker|https?)://|\s", "", text).partition(":")
    try:
        parse_image(corrected := name.lower() + colon + tag)
    except InvalidImageError:
        return None
    return corrected
