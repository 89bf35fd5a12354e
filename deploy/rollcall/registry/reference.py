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
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"(?P<machine>{_LABEL}(?:\.{_LABEL})*)(?::(?P<port>[0-9]{{1,5}}))?")
_LONGEST_MACHINE, _LONGEST_REPOSITORY = 253, 255  # as DNS and registries allow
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
            f"{host}{'/' if _docker_takes_for_a_host(host) else '#'}{self.repository}"
            + (f":{self.tag}" if self.tag else "")
            + (f"@{self.digest}" if self.digest else "")
        )


def parse_image(text: str) -> ImageRef:
    if text.startswith(("/", ".", "~", "$", "file:")) or text.endswith((*IMAGE_FILES, ".tar")):
        raise InvalidImageError("is a local file")
    if "://" in text:
        raise InvalidImageError("starts with a scheme")
    host, separator, name = text.partition("#" if "#" in text else "/")
    if not separator or (separator == "/" and not _docker_takes_for_a_host(host)):
        host, name = DOCKER_HUB, text
    found = _NAME.fullmatch(name) if len(name) < 512 else None
    if not found or not _is_host(host):
        raise InvalidImageError("is not a valid reference")
    registry = DOCKER_HUB if host.lower() in _DOCKER_HUB_ALIASES else host.lower()
    repository = found["repository"]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    if len(repository) > _LONGEST_REPOSITORY:
        raise InvalidImageError(f"has a name of over {_LONGEST_REPOSITORY} characters")
    return ImageRef(registry, repository, found["tag"] or (None if found["digest"] else "latest"), found["digest"])


def _docker_takes_for_a_host(part: str) -> bool:
    """Says whether Docker reads an image's first part as a host. Otherwise only enroot's `#` can make it one."""
    return "." in part or ":" in part or part == "localhost"


def _is_host(text: str) -> bool:
    found = _HOST.fullmatch(text.lower()) if text.isascii() else None
    return bool(found and len(found["machine"]) <= _LONGEST_MACHINE and int(found["port"] or 0) < 2**16)


def allowed_registries(added: Iterable[str]) -> frozenset[str]:
    return frozenset((*PUBLIC_REGISTRIES, *(host.lower() for host in added)))
