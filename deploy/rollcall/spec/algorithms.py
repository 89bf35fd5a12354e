"""The table of algorithms, and the objective that a job's settings make of one. `check` and the trainer read it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rollcall.spec.settings import RlAlgorithm, RlLossAveraging, RlSettings

Averaging = Literal[RlLossAveraging, "longest-response"]


class Algorithm(NamedTuple):
    standardises: bool  # divides advantages by their group's deviation
    ratio: Literal["token", "sequence"]  # what one importance ratio covers
    averaging: Averaging | None = None  # None leaves it to `loss-averaging`
    has_fused_loss: bool = False  # a token's loss is the clipped surrogate that `linear_grpo_loss` computes
    defaults: Mapping[str, float] = {}  # of settings, in place of the schema's


ALGORITHMS: dict[RlAlgorithm, Algorithm] = {
    "grpo": Algorithm(standardises=True, ratio="token", has_fused_loss=True),
    "dr-grpo": Algorithm(standardises=False, ratio="token", averaging="longest-response", has_fused_loss=True),
    # A sequence's mean ratio never strays as far as GRPO's clips.
    "gspo": Algorithm(
        standardises=True, ratio="sequence", averaging="sequence", defaults={"clip-low": 3e-4, "clip-high": 4e-4}
    ),
}
_KNOWN_TO_FUSED_LOSS = ("algorithm", "averaging", "max_response_len", "clip_low", "clip_high")


@dataclass(frozen=True)
class Objective:
    algorithm: Algorithm
    averaging: Averaging
    max_response_len: int
    clip_low: float
    clip_high: float
    kl_coef: float
    entropy_coef: float
    importance_cap: float

    @classmethod
    def of(cls, settings: RlSettings) -> Objective:
        algorithm = ALGORITHMS[settings.algorithm]
        return cls(
            algorithm,
            averaging=algorithm.averaging or settings.loss_averaging,
            max_response_len=settings.max_response_len,
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            kl_coef=settings.kl_coef,
            entropy_coef=settings.entropy_coef,
            importance_cap=settings.importance_cap,
        )

    @property
    def is_regularised(self) -> bool:
        """A regularised objective has a gradient even for a sample without an advantage."""
        return bool(self.kl_coef or self.entropy_coef)

    @property
    def has_fused_loss(self) -> bool:
        """Any term that the fused loss does not know must be off, so a new one is safe until the kernel learns it."""
        others = (each.name for each in dataclasses.fields(self) if each.name not in _KNOWN_TO_FUSED_LOSS)
        return self.algorithm.has_fused_loss and not any(getattr(self, name) for name in others)
