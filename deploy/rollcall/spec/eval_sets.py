"""Gives each held-out set of a job its whole settings, and names and defines its scores."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rollcall.spec.settings import RlEval, RlSettings

_SCORE = re.compile(r"eval(?:_initial)?/(?:([^/]+)/)?(?:reward_mean|pass_at_([1-9][0-9]{0,8}))")


class Measure(NamedTuple):
    """Names one score of an evaluation."""

    set: str = ""  # empty for all prompts
    k: int = 0  # of pass@k; 0 for the mean reward

    @classmethod
    def of(cls, metric: str) -> Measure | None:
        return cls(found[1] or "", int(found[2] or 0)) if (found := _SCORE.fullmatch(metric)) else None

    def metric(self, prefix: str = "eval") -> str:
        return "/".join(filter(None, [prefix, self.set, f"pass_at_{self.k}" if self.k else "reward_mean"]))


def loss_metric(name: str = "", prefix: str = "eval") -> str:
    """Names an `sft` job's loss on one set, or on all held-out rows."""
    return "/".join(filter(None, [prefix, name, "loss"]))


def eval_sets(settings: RlSettings) -> dict[str, RlEval]:
    """Returns the sets by name; that of `eval.data` has none. What a set does not say, `eval` does."""
    common = {key: value for key, value in settings.eval.mapping.items() if key != "sets"}
    owns: dict[str, Mapping[str, Any]] = {"": {}} if settings.eval.data else {}
    owns |= {name: own.mapping for name, own in (settings.eval.sets or {}).items()}
    sets = {}
    for name, own in owns.items():
        # Greedy replies are all the same, so pass@k would only repeat pass@1.
        must_sample = max(RlEval({**common, **own}).pass_at or [1]) > 1 and not settings.eval.temperature
        sets[name] = RlEval({**common, **({"temperature": settings.temperature} if must_sample else {}), **own})
    return sets


def measures(settings: RlSettings) -> list[Measure]:
    """Lists each set's mean reward, and then its pass@k."""
    return [Measure(name, k) for name, own in eval_sets(settings).items() for k in sorted({0, *(own.pass_at or ())})]


def pass_at(k: int, samples: int, right: int) -> float:
    """Estimates without bias the chance that one of k replies is right (Chen et al., 2021). It takes k samples."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k) if samples >= k else math.nan


def lengths_of(own: RlEval, settings: RlSettings) -> tuple[int, int]:
    """Returns the most tokens of a set's prompts and of its replies."""
    return own.max_prompt_len or settings.max_prompt_len, own.max_response_len or settings.max_response_len


def longest_sequence(settings: RlSettings) -> int:
    """Returns the most tokens that the engine must hold for one sample, in training or in an evaluation."""
    held_out = (sum(lengths_of(own, settings)) for own in eval_sets(settings).values())
    return max([settings.max_prompt_len + settings.max_response_len, *held_out])


def key_of(name: str, setting: str) -> str:
    """Spells a set's setting as a config does."""
    return f"eval.sets.{name}.{setting}" if name else f"eval.{setting}"
