"""What a gate needs of its jobs. `check` asks it of their settings, and the gate of their run folders."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

MIN_STEPS = 24
WARM_UP = 5
FEWEST_SEEDS = 3
LIMITS = ("at-most", "at-least")
REPEAT_SETTINGS = ("seed", "repeat")  # runs that differ in these alone repeat one experiment
HELD_OUT, TRAINING = "held-out", "training"

_TIMING = re.compile(r".*(_s|_s_delta|_s_total|/seconds)")
_OF_THE_MACHINERY = re.compile(
    r"perf/.*|train/(rl_kernel_.*|updates|rollout_logprob_abs_diff)|rollout/(retries|staleness)"
)
_SCORES = {"rollout/reward_mean": TRAINING, "eval/reward_mean": HELD_OUT, "eval_initial/reward_mean": HELD_OUT}
_WITHOUT_EFFECT = ("fixed-samples",)
# What changes with a setting, and so belongs to an arm that sets it.
FOLLOWS = {
    "reward": ("reward code",),
    "eval.reward": ("reward code",),
    "environment.class": ("reward code",),
    "logp": ("logp-strict",),
    "algorithm": ("clip-low", "clip-high"),
    "data.path": ("data content", "data.revision"),
    "eval.data.path": ("eval.data content", "eval.data.revision"),
    "model": ("model content",),
    "image": ("image content", "python", "package"),
}


def settings_outside(settings: Mapping[str, Any], arm: Collection[str]) -> dict[str, Any]:
    """The flat `settings` in which two jobs must agree to be a pair."""
    sizes = [settings.get(name, 0) for name in ("prompts-per-step", "samples-per-prompt")]
    is_one_batch = all(type(size) is int for size in sizes) and settings.get("global-batch-size") == math.prod(sizes)
    follows = is_one_batch and {"prompts-per-step", "samples-per-prompt"} & set(arm)
    return without(settings, [*arm, "global-batch-size"] if follows else arm)


def without(values: Mapping[str, Any], arm: Collection[str]) -> dict[str, Any]:
    dropped = {*arm, *_WITHOUT_EFFECT, *(follower for name in arm for follower in FOLLOWS.get(name, ()))}
    below = tuple(name + separator for name in dropped for separator in "." + " " * (name == "package"))
    return {name: value for name, value in values.items() if name not in dropped and not name.startswith(below)}


def is_timing(metric: str) -> bool:
    return bool(_TIMING.fullmatch(metric))


def is_learned(metric: str) -> bool:
    """Whether it follows what a run happens to learn, so that its steps say nothing of another seed's."""
    return not (is_timing(metric) or _OF_THE_MACHINERY.fullmatch(metric))


def compared_metrics(gate: Mapping[str, Any]) -> list[str]:
    """Those in which the candidate is held against the baseline, and not against a limit."""
    if gate["kind"] == "metrics":
        return [each["metric"] for each in gate.get("require", ()) if each["is"] not in LIMITS]
    return ["eval/reward_mean" if gate["kind"] == "paired" else "rollout/reward_mean"]


def compared_scores(gate: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(_SCORES[metric] for metric in compared_metrics(gate) if metric in _SCORES))


def scorer(settings: Mapping[str, Any], scores: str) -> str:
    """What gives a job's `scores`, from its flat settings. An environment may have a `reward()` of its own."""
    if scores == HELD_OUT and "eval.reward" in settings:
        return str(settings["eval.reward"])
    return " or ".join(str(settings[name]) for name in ("environment.class", "reward") if name in settings) or "none"


def one_reward_fix(scores: str) -> str:
    common = "Give both arms one `eval.reward`"
    return f"{common}." if scores == HELD_OUT else f"{common}, and compare their held-out scores."
