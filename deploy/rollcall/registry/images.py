"""Lists the images that a project's entries use."""

from __future__ import annotations

from collections.abc import Iterable

from rollcall.config.entry import Entry
from rollcall.config.project import Project
from rollcall.registry.reference import ImageRef, InvalidImageError, parse_image


def allows_private_images(project: Project) -> bool:
    return any(
        project.policy.severities.get(rule, "blocking") != "blocking" for rule in ("image-public", "image-pullable")
    )


def container_images(project: Project, entries: Iterable[Entry]) -> dict[ImageRef, list[Entry]]:
    """Returns each valid image, with the entries that start a container from it."""
    users: dict[ImageRef, list[Entry]] = {}
    for entry in entries:
        if project.uses_container(entry):
            try:
                image = parse_image(entry.image)
            except InvalidImageError:  # the image-public rule reports it
                continue
            users.setdefault(image, []).append(entry)
    return users
