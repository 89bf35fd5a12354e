"""Image references. The oracle is a second parser, which follows the grammar of Docker's references part by part."""

from __future__ import annotations

import re
from random import Random

from tests.properties.mutations import mutate_bytes
from tests.properties.target import Target

from rollcall.registry.reference import DOCKER_HUB, IMAGE_FILES, ImageRef, InvalidImageError, parse_image

_DIGEST = "sha256:" + "0123456789abcdef" * 4
_SEEDS = (
    *("ubuntu", "vllm/vllm-openai:v0.26.0", "docker.io/library/ubuntu:24.04", "localhost/a__b/c--d", "ghcr.io#a/b:c"),
    *(
        f"registry.example:5000/team/a.b:V_1@{_DIGEST}",
        f"nvcr.io#nvidia/pytorch:{_DIGEST}",
        f"a/b@{_DIGEST}",
        "./a.sqsh",
    ),
)
_WORDS = [word.encode() for word in (*"/:@#.-_A0", "://", "localhost", "docker.io", "library/", ".sif", _DIGEST)]


class Images(Target):
    seeds = [("image", seed.encode()) for seed in _SEEDS]  # noqa: RUF012

    def mutate(self, name: str, content: bytes, random: Random) -> bytes:
        return mutate_bytes(content, random, _WORDS)

    def check(self, name: str, content: bytes) -> None:
        text = content.decode(errors="replace")
        try:
            image = parse_image(text)
        except InvalidImageError:
            image = None
        if image:
            assert parse_image(str(image)) == image, "the canonical form is another image"
        is_enroots = "#" in text or ":sha256:" in text
        is_file = text.endswith((*IMAGE_FILES, ".tar")) or text.startswith("file:")
        if not (is_enroots or is_file):
            assert image == _as_docker_reads(text)


def _as_docker_reads(text: str) -> ImageRef | None:
    named, at, digest = text.partition("@")
    *path, last = named.split("/")
    last, colon, tag = last.partition(":")
    has_host = bool(path) and (path[0] == "localhost" or "." in path[0] or ":" in path[0])
    host = path.pop(0) if has_host else "docker.io"
    machine, has_port, port = host.partition(":")
    label = r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
    is_valid = (
        all(re.fullmatch(label, each) for each in machine.split("."))
        and (not has_port or (re.fullmatch("[0-9]{1,5}", port) and int(port) < 2**16))
        and all(re.fullmatch(r"[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*", each) for each in (*path, last))
        and (not colon or re.fullmatch(r"\w[\w.-]{0,127}", tag, re.ASCII))
        and (not at or re.fullmatch("sha256:[0-9a-f]{64}", digest))
    )
    if host.lower() in ("docker.io", "index.docker.io", "registry.hub.docker.com", DOCKER_HUB):
        host, path = DOCKER_HUB, path or ["library"]
    repository = "/".join([*path, last])
    if not is_valid or len(repository) > 255 or len(machine) > 253 or max(map(len, machine.split("."))) > 63:
        return None
    return ImageRef(host.lower(), repository, tag or (None if digest else "latest"), digest or None)
