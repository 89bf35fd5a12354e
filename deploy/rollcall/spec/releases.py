"""Lists vLLM's releases, by which `check` judges an image, `submit` picks the overlay and a job picks vLLM's flags."""

from __future__ import annotations

import re
from typing import NamedTuple

DEFAULT_OVERLAY = "overlay-requirements.txt"
_SCALE_OUT = ("--enable-scale-out",)  # serves the token route
# The first release that can run each `model_type`: the earlier ones have no model of their own for it, nor a
# transformers to fall back on. Every family has a row. What has none is left to vLLM.
FIRST_RELEASES = {
    **dict.fromkeys(("llama", "mistral", "qwen2"), (0, 0)),
    **dict.fromkeys(("qwen3", "qwen3_moe"), (0, 8)),
    "glm4_moe": (0, 10),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), (0, 17)),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), (0, 27)),  # saved without the vision tower; only served
}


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
    is_tuned: bool = False  # our scheduler, patches and sizes of CUDA graphs were written against its source
    has_fixed_word_limits: bool = False  # its second model runner dies of over 128 bad words, and its first does not
    version: tuple[int, int] | None = None  # that which the row was looked up by

    def model_refusal(self, model_type: object) -> tuple[str, str] | None:
        """Gives the cause and the fix, if this release is known not to run such a model."""
        first = FIRST_RELEASES.get(str(model_type), (0, 0))
        if self.version is None or self.version >= first:
            return None
        able = next(row.since for row in RELEASES if row.is_supported and row.since >= first)
        cause = f"vLLM {_text(self.version)} cannot run its model_type `{model_type}`, which came with {_text(first)}."
        return cause, f"Use `vllm/vllm-openai:v{_text(able)}.0`."


def _text(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


# It has a second way to reload weights, and would prepare for that one.
_NEWEST = Release(
    (0, 36), overlay="overlay-vllm-0.36.txt", flags=_SCALE_OUT, variables=(("VLLM_RELOAD_MODE", "layerwise"),)
)
RELEASES = (
    Release((0, 0), fault="comes with a PyTorch before 2.11, which the trainer needs"),
    Release((0, 20), has_fixed_word_limits=True),
    Release(
        (0, 26),
        is_supported=True,
        has_dynamo=True,
        forks=True,
        has_rust_front_end=True,
        is_tuned=True,
        has_fixed_word_limits=True,
    ),
    Release((0, 27), has_fixed_word_limits=True),
    Release((0, 28)),
    Release((0, 30), flags=_SCALE_OUT),
    _NEWEST._replace(since=(0, 34)),  # from here on, vLLM needs huggingface_hub 2
    _NEWEST._replace(is_supported=True),
    _NEWEST._replace(since=(0, 37)),
)
UNKNOWN = Release((0, 0))
OVERLAYS = tuple(dict.fromkeys(release.overlay for release in RELEASES))
SUPPORTED = " or ".join(_text(release.since) for release in RELEASES if release.is_supported)
_VLLMS_IMAGE = re.compile(r"(?:^|[/#])vllm/vllm-openai(?P<variant>-\w+)?(?::(?P<tag>[\w.-]+)|$)")


def release_of(version: str) -> Release:
    """Finds the release of a vLLM version or tag. A build without git's tags calls itself 0.1.dev, whatever its age."""
    if not (found := re.match(r"v?(\d+)\.(\d+)\.\d", version)):
        return UNKNOWN
    number = int(found[1]), int(found[2])
    return [row for row in RELEASES if row.since <= number][-1]._replace(version=number)


def release_of_image(image: str) -> Release:
    """Finds an image's release of vLLM. Only vLLM's own name one, and only those for NVIDIA's GPUs are supported."""
    if not (found := _VLLMS_IMAGE.search(image)):
        return UNKNOWN
    release = RELEASES[-1] if re.match("latest|nightly", found["tag"] or "latest") else release_of(found["tag"])
    return release._replace(is_supported=False) if found["variant"] else release
