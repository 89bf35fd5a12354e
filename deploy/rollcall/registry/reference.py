"""Parses image references, in Docker's spelling and in enroot's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

DOCKER_HUB = "registry-1.docker.io"
PUBLIC_REGISTRIES = (DOCKER_HUB, "nvcr.io", "ghcr.io", "quay.io")
IMAGE_FILES = (".sqsh", ".squashfs", ".sif")
DIGEST = r"sha256:[0-9a-f]{64}"

_DOCKER_HUB_ALIASES = ("docker.io", "index.docker.io", "registry.hub.docker.com")
_HOST = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?(:[0-9]{1,5})?")
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_NAME = re.compile(
    rf"(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)"
    rf"(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}}))??(?:[@:](?P<digest>{DIGEST}))?"
)


class InvalidImageError(ValueError):
    """An image reference is malformed. The message completes "the image ..."."""


@dataclass(frozen=True)
class ImageRef:
    registry: str  # the host to contact
    repository: str
    tag: str | None
    digest: str | None = None

    def __str__(self) -> str:
        """Returns the canonical reference, which is the same for every spelling of an image."""
        host = "docker.io" if self.registry == DOCKER_HUB else self.registry
        return (
            f"{host}/{self.repository}"
            + (f":{self.tag}" if self.tag else "")
            + (f"@{self.digest}" if self.digest else "")
        )


def parse_image(text: str) -> ImageRef:
    if text.startswith(("/", ".", "~", "$", "file:")) or text.endswith((*IMAGE_FILES, ".tar")):
        raise InvalidImageError("is a local file")
    if "://" in text:
        raise InvalidImageError("starts with a scheme")
    host, separator, name = text.partition("#" if "#" in text else "/")
    if not separator or (separator == "/" and not re.search(r"[.:]|^localhost$", host)):
        host, name = DOCKER_HUB, text
    host = host.lower()
    found = _NAME.fullmatch(name) if len(name) < 512 else None
    if not found or not _HOST.fullmatch(host):
        raise InvalidImageError("is not a valid reference")
    registry = DOCKER_HUB if host in _DOCKER_HUB_ALIASES else host
    repository = found["repository"]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return ImageRef(registry, repository, found["tag"] or (None if found["digest"] else "latest"), found["digest"])


def allowed_registries(added: Iterable[str]) -> frozenset[str]:
    return frozenset((*PUBLIC_REGISTRIES, *(host.lower() for host in added)))
