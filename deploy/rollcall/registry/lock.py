"""Reads and writes images/lock.json, which pins each image's digest and CPU architectures."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rollcall.config.paths import IMAGE_LOCK
from rollcall.config.team import make_shared, share
from rollcall.config.tree import Tree, WorkTree
from rollcall.registry.reference import DIGEST
from rollcall.spec import UserError, write_json
from rollcall.spec.shapes import by_name, check_shape, newer_format, parse_stored
from rollcall.spec.text import decode

LOCK_VERSION = 1


@dataclass(frozen=True)
class Pin:
    digest: str
    architectures: tuple[str, ...]  # by the names that runners use: x86_64, aarch64


def read_lock(root: Path, tree: Tree | None = None) -> dict[str, Pin]:
    """Returns the locked pins by canonical reference."""
    content = (tree or WorkTree(root)).read(IMAGE_LOCK)
    if content is None:
        return {}
    try:
        check_shape(lock := parse_stored(decode(content)), {"version": int})
        if lock["version"] > LOCK_VERSION:
            raise UserError(newer_format(IMAGE_LOCK))
        check_shape(lock, {"images": by_name({"digest": str, "architectures": [str]})})
        pins = {name: Pin(pin["digest"], tuple(pin["architectures"])) for name, pin in lock["images"].items()}
        for name, pin in pins.items():
            if not re.fullmatch(DIGEST, pin.digest):
                raise ValueError(f"{name} has no sha256 digest")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{IMAGE_LOCK}:{getattr(error, 'lineno', 1)}: not a lock file ({error}). "
            "Restore it from git, or remove it and run `rollcall images lock`."
        ) from error
    return pins


def moved_pins(root: Path, then: Tree, now: Tree) -> set[str]:
    """Returns the images that both trees lock, at different digests. A damaged lock is for `read_lock` to report."""
    if then.read(IMAGE_LOCK) == now.read(IMAGE_LOCK):
        return set()
    try:
        old, new = read_lock(root, then), read_lock(root, now)
    except UserError:
        return set()
    return {name for name in old.keys() & new.keys() if old[name].digest != new[name].digest}


def write_lock(root: Path, pins: Mapping[str, Pin]) -> None:
    images = {name: {"digest": pin.digest, "architectures": pin.architectures} for name, pin in pins.items()}
    make_shared((root / IMAGE_LOCK).parent)
    write_json(root / IMAGE_LOCK, {"version": LOCK_VERSION, "images": images})
    share(root / IMAGE_LOCK)
