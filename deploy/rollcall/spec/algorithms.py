"""Lists the algorithms, and makes an objective of one with a job's settings. `check` and the trainer read it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rollcall.spec.lookup import setting_of
from rollcall.spec.settings import RlAlgorithm, RlLossAveraging, RlSettings

NO_REWARD = "none"
Averaging = Literal[RlLossAveraging, "longest-response"]
Advantage = Literal["standardised", "centred", "leave-one-out", "teacher", "one"]


class Algorithm(NamedTuple):
    advantage: Advantage  # how a reward is compared with its group's, unless a teacher judges each token
    ratio: Literal["token", "sequence"]  # what one importance ratio covers
    clips: Literal["surrogate", "weight"] = "surrogate"  # a token whose weight is clipped keeps its gradient
    averaging: Averaging | None = None  # None leaves it to `loss-averaging`
    has_fused_loss: bool = False  # a token's loss is the clipped surrogate that `linear_grpo_loss` computes
    defaults: Mapping[str, float | str] = {}  # of settings, in place of the schema's


ALGORITHMS: dict[RlAlgorithm, Algorithm] = {
    "grpo": Algorithm("standardised", "token", has_fused_loss=True),
    "dr-grpo": Algorithm("centred", "token", averaging="longest-response", has_fused_loss=True),
    # A sequence's mean ratio never strays as far as GRPO's clips.
    "gspo": Algorithm("standardised", "sequence", averaging="sequence", defaults={"clip-low": 3e-4, "clip-high": 4e-4}),
    "rloo": Algorithm("leave-one-out", "token", has_fused_loss=True),
    # CISPO bounds the weight only from above.
    "cispo": Algorithm("standardised", "token", clips="weight", defaults={"clip-low": 1.0, "clip-high": 0.2}),
    # A token's advantage takes the old log-probs, which the fused loss would find too late.
    "distill": Algorithm("teacher", "token", defaults={"reward": NO_REWARD, "samples-per-prompt": 1}),
    # No config names this one: it is what an `sft` scenario has.
    "sft": Algorithm("one", "token", averaging="token", has_fused_loss=True),
}
_KNOWN_TO_FUSED_LOSS = (
    *("algorithm", "clip_low", "clip_high", "dual_clip"),
    *("averaging", "max_response_len", "masks_truncated"),  # these reach it as the tokens' weights
)


def is_supervised(settings: Mapping[str, Any]) -> bool:
    """Says whether these are the settings of an `sft` job."""
    return bool(setting_of(settings, "algorithm") == "sft")


def supervised_loss(row: Mapping[str, Any]) -> float | None:
    """Reads the cross-entropy from a step's metrics. An `rl` step has a reward, and a loss that says little."""
    loss = None if "rollout/reward_mean" in row else row.get("train/loss")
    return loss if isinstance(loss, int | float) else None


def defaults_for(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults that the algorithm of these settings has in place of the schema's."""
    defaults = ALGORITHMS[given["algorithm"]].defaults
    return {key: value for key, value in defaults.items() if not (key == "reward" and given.get("rewards"))}


class Correction(NamedTuple):
    """Says how a token is weighted by the trainer's probability over the engine's."""

    floor: float
    cap: float
    masks: bool  # a token over the cap gets no weight, and not the cap


class OwnLoss(NamedTuple):
    name: str  # module:function
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Objective:
    algorithm: Algorithm
    averaging: Averaging
    max_response_len: int
    masks_truncated: bool
    clip_low: float
    clip_high: float
    dual_clip: float | None
    kl_coef: float
    entropy_coef: float
    correction: Correction | None
    own_loss: OwnLoss | None

    @classmethod
    def of(cls, settings: RlSettings) -> Objective:
        algorithm, cap = ALGORITHMS[settings.algorithm], settings.importance_cap
        masks = settings.importance_correction == "masked"
        return cls(
            algorithm,
            averaging=algorithm.averaging or settings.loss_averaging,
            max_response_len=settings.max_response_len,
            masks_truncated=settings.mask_truncated,
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            dual_clip=settings.dual_clip,
            kl_coef=settings.kl_coef,
            entropy_coef=settings.entropy_coef,
            correction=Correction(settings.importance_floor, cap, masks) if cap else None,
            own_loss=OwnLoss(settings.loss, settings.loss_args or {}) if settings.loss else None,
        )

    @property
    def distills(self) -> bool:
        return self.algorithm.advantage == "teacher"

    @property
    def has_reference(self) -> bool:
        """Says whether the trainer holds a second model: the teacher, or the one that training started from."""
        return bool(self.kl_coef or self.distills)

    @property
    def is_regularised(self) -> bool:
        """Says whether a sample without an advantage may still have a gradient, as it may with the user's own loss."""
        return bool(self.kl_coef or self.entropy_coef or self.own_loss)

    @property
    def has_fused_loss(self) -> bool:
        """Says whether the fused loss computes this objective.

        Any term that the fused loss does not know must be off, so a new one is safe until the kernel learns it.
        """
        others = (each.name for each in dataclasses.fields(self) if each.name not in _KNOWN_TO_FUSED_LOSS)
        return self.algorithm.has_fused_loss and not any(getattr(self, name) for name in others)
