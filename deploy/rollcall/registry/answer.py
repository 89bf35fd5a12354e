"""Holds a registry's answer about an image, and words it for the user."""

from __future__ import annotations

from dataclasses import dataclass

from rollcall.registry.lock import Pin
from rollcall.registry.reference import ImageRef

FOUND, MISSING, PRIVATE, RATE_LIMITED, UNREACHABLE = "found", "missing", "private", "rate-limited", "unreachable"
LOCK_IT = "Run `rollcall images lock` where there is internet, and commit images/lock.json."


@dataclass(frozen=True)
class Answer:
    status: str
    pin: Pin | None = None
    detail: str = ""

    @property
    def refused(self) -> bool:
        """Says whether the image is known to be missing or private. The other failures leave that open."""
        return self.status in (MISSING, PRIVATE)

    def explain(self, image: ImageRef) -> tuple[str, str]:
        """Returns the message and the fix of a failed look-up."""
        return {
            MISSING: (
                f"the image {image} is missing: {image.registry} has no such name, tag or digest.",
                "Correct it, or push the image first. If a locked digest is gone, run `rollcall images lock --update`.",
            ),
            PRIVATE: (
                f"the image {image} is private: {image.registry} refuses it to an anonymous client.",
                "Make it public, or use a public image. Some registries answer so for a misspelt name too.",
            ),
            RATE_LIMITED: (
                f"{image.registry} has rate-limited this address, so it did not say whether {image} is there.",
                "Try `rollcall images lock` later, or from another network, and commit images/lock.json.",
            ),
            UNREACHABLE: (
                f"{image.registry} is unreachable ({self.detail}), so {image} could not be looked up.",
                LOCK_IT,
            ),
        }[self.status]
