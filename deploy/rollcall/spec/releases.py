"""The table of vLLM's releases. `check` judges an image by it, `submit` picks the overlay, and a job vLLM's flags."""

from __future__ import annotations

import re
from typing import NamedTuple

DEFAULT_OVERLAY = "overlay-requirements.txt"
_SCALE_OUT = ("--enable-scale-out",)  # serves the token route


class Release(NamedTuple):
    """Holds from its version up to the next row's. What a row does not claim is off."""

    since: tuple[int, int]
    is_supported: bool = False
    fault: str | None = None  # why no training job can run on it
    overlay: str = DEFAULT_OVERLAY  # a lock in images/
    flags: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    has_dynamo: bool = False  # the overlay has the release of Dynamo that is made for it
    forks: bool = False  # on NVIDIA's GPUs its scheduler and workers may be forks, which import nothing again
    has_rust_front_end: bool = False  # that front end serves all the routes that a training job calls


# It has a second way to reload weights, and would prepare for that one.
_NEWEST = Release(
    (0, 36), overlay="overlay-vllm-0.36.txt", flags=_SCALE_OUT, variables=(("VLLM_RELOAD_MODE", "layerwise"),)
)
RELEASES = (
    Release((0, 0), fault="comes with a PyTorch before 2.11, which the trainer needs"),
    Release((0, 20)),
    Release((0, 26), is_supported=True, has_dynamo=True, forks=True, has_rust_front_end=True),
    Release((0, 27)),
    Release((0, 30), flags=_SCALE_OUT),
    _NEWEST._replace(since=(0, 34)),  # from here on, vLLM needs huggingface_hub 2
    _NEWEST._replace(is_supported=True),
    _NEWEST._replace(since=(0, 37)),
)
UNKNOWN = Release((0, 0))
OVERLAYS = tuple(dict.fromkeys(release.overlay for release in RELEASES))
SUPPORTED = " or ".join("{}.{}".format(*release.since) for release in RELEASES if release.is_supported)
_VLLMS_IMAGE = re.compile(r"(?:^|[/#])vllm/vllm-openai(?P<variant>-\w+)?(?::(?P<tag>[\w.-]+)|$)")


def release_of(version: str) -> Release:
    """Takes a version or a tag. A build without git's tags calls itself 0.1.dev, whatever its age."""
    found = re.match(r"v?(\d+)\.(\d+)\.\d", version)
    return [row for row in RELEASES if row.since <= (int(found[1]), int(found[2]))][-1] if found else UNKNOWN


def release_of_image(image: str) -> Release:
    """Only vLLM's own images name their release, and only those for NVIDIA's GPUs are supported."""
    if not (found := _VLLMS_IMAGE.search(image)):
        return UNKNOWN
    release = RELEASES[-1] if re.match("latest|nightly", found["tag"] or "latest") else release_of(found["tag"])
    return release._replace(is_supported=False) if found["variant"] else release
