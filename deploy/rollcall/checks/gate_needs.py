"""Says what a gate needs of its jobs. `check` asks it of their settings, and the gate of their run folders."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from rollcall.config.schema import row_schema
from rollcall.spec.eval_sets import Measure, key_of, loss_metric
from rollcall.spec.lookup import setting_of
from rollcall.spec.settings import GateRequireIs, GateSettings, SettingKey
from rollcall.sweep.axes import Settings, combinations, flatten

MIN_STEPS = 24
WARM_UP = 5
FEWEST_SEEDS = 3
LIMITS: tuple[GateRequireIs, ...] = ("at-most", "at-least")
# Runs that differ in these alone repeat one experiment.
REPEAT_SETTINGS: tuple[SettingKey, ...] = ("seed", "repeat")
CODE = "code"  # among an arm's names, it lets the runs differ in their code too
HELD_OUT, TRAINING = "held-out", "training"

_TIMING = re.compile(r".*(_s|_s_delta|_s_total|/seconds)")
_OF_THE_MACHINERY = re.compile(
    r"perf/.*|train/(rl_kernel_.*|updates|(rollout|probe)_logprob_abs_diff)|rollout/(retries|staleness(_mean)?)"
)
_TRAINING_SCORE = re.compile(r"rollout/([^/]+/)?reward_mean")
_OF_SFT = re.compile(
    r"perf/(\w+_s|peak_vram_bytes)|train/(loss|grad_norm|lr|entropy|logprob_mean|updates|rl_kernel_.*)"
    r"|rollout/(epoch|response_len_mean)|eval(_initial)?/seconds"
)
_SET_PATH = re.compile(r"(eval\.sets\.[^.]+\.data)\.path")
_WITHOUT_EFFECT: tuple[SettingKey, ...] = ("fixed-samples", "keep-checkpoints")
_ROLLOUT_SIZES: tuple[SettingKey, ...] = ("prompts-per-step", "samples-per-prompt")
_SCORERS: tuple[SettingKey, ...] = ("environment.class", "reward")
# What changes with a setting, and so belongs to an arm that sets it.
FOLLOWS = {
    "reward": ("reward code",),
    "eval.reward": ("reward code",),
    "data.mix": ("reward code",),
    "environment.class": ("reward code",),
    "loss": ("reward code", "loss-args"),
    "teacher": ("teacher content",),
    "logp": ("logp-strict",),
    "algorithm": ("clip-low", "clip-high"),
    "data.path": ("data content", "data.revision"),
    "eval.data.path": ("eval.data content", "eval.data.revision"),
    "model": ("model content", "model-revision"),
    "from": ("start",),
    "image": ("image content", "python", "package"),
    CODE: ("Rollcall's code", "reward code", "lock", "python", "package"),
}


def arm_settings(gate: GateSettings, kind: str) -> list[Settings]:
    """Returns the flat settings that pick the baseline's jobs, and then those of each candidate."""
    return [flatten(arm) for arm in (gate.baseline, *combinations(gate.candidate, row_schema(kind)))]


def required_steps(gate: GateSettings) -> tuple[int, int]:
    """Returns the fewest steps that a run must have, and how many of them are warm-up."""
    warm_up = WARM_UP if gate.warm_up is None else gate.warm_up
    return max(gate.min_steps or MIN_STEPS, warm_up + gate.last if gate.last else 0), warm_up


def settings_outside(settings: Mapping[str, Any], arm: Collection[str]) -> dict[str, Any]:
    """Returns the flat `settings` in which two jobs must agree to be a pair."""
    sizes = [setting_of(settings, name) for name in _ROLLOUT_SIZES]
    batch = setting_of(settings, "global-batch-size")
    is_one_batch = all(type(size) is int for size in sizes) and batch == math.prod(sizes)
    follows = is_one_batch and set(_ROLLOUT_SIZES) & set(arm)
    return without(settings, [*arm, "global-batch-size"] if follows else arm)


def without(values: Mapping[str, Any], arm: Collection[str]) -> dict[str, Any]:
    if any(name.startswith("rewards.") for name in arm):  # one arm may have a reward that the other lacks
        arm = [*arm, "reward", "reward code"]
    dropped = {*arm, *_WITHOUT_EFFECT, *(follower for name in arm for follower in FOLLOWS.get(name, ()))}
    dropped |= {found[1] + end for found in map(_SET_PATH.fullmatch, arm) if found for end in (" content", ".revision")}
    below = tuple(name + separator for name in dropped for separator in "." + " " * (name == "package"))
    return {name: value for name, value in values.items() if name not in dropped and not name.startswith(below)}


def is_timing(metric: str) -> bool:
    return bool(_TIMING.fullmatch(metric))


def is_learned(metric: str) -> bool:
    """Says whether a metric depends on what a run happens to learn, so that its steps say nothing of another seed's."""
    return not (is_timing(metric) or _OF_THE_MACHINERY.fullmatch(metric))


def may_be_in_sft(metric: str, sets: Collection[str]) -> bool:
    """Says whether an `sft` job with these held-out sets logs the metric."""
    losses = {loss_metric(name, prefix) for name in ("", *sets) for prefix in ("eval", "eval_initial")}
    return metric in losses or bool(_OF_SFT.fullmatch(metric))


def compared_metrics(gate: GateSettings) -> list[str]:
    """Returns the metrics in which the candidate is compared with the baseline, and not with a limit."""
    if gate.kind == "metrics":
        return [each.metric for each in gate.require or () if each.is_ not in LIMITS]
    return ["eval/reward_mean" if gate.kind == "paired" else "rollout/reward_mean"]


def compared_scores(gate: GateSettings) -> list[str]:
    scores = (metric for metric in compared_metrics(gate) if Measure.of(metric) or _TRAINING_SCORE.fullmatch(metric))
    return list(dict.fromkeys(HELD_OUT if Measure.of(metric) else TRAINING for metric in scores))


def set_names(settings: Mapping[str, Any]) -> list[str]:
    """Names the `eval.sets` of a job, from its flat settings."""
    return sorted({name.split(".")[2] for name in settings if name.startswith("eval.sets.")})


def scorer(settings: Mapping[str, Any], scores: str) -> str:
    """Names what gives a job's `scores`, from its flat settings. An environment may have a `reward()` of its own."""
    names = [str(settings[name]) for name in _SCORERS if name in settings]
    if weighted := [f"{weight:g} × {name}" for name, weight in _below("rewards", settings) if weight]:
        names.append(" + ".join(weighted))
    of_job = " or ".join(names) or "none"
    if scores == HELD_OUT:
        common = setting_of(settings, "eval.reward") or of_job
        rewards = [settings.get(key_of(name, "reward"), common) for name in set_names(settings)] or [common]
    else:
        rewards = [source.get("reward", of_job) for source in setting_of(settings, "data.mix") or [{}]]
    text = " and ".join(map(str, rewards if len(set(map(str, rewards))) > 1 else rewards[:1]))
    # Which of these a reward for held-out prompts takes, only its source tells. A run records that in a hash.
    is_trainings = scores == TRAINING or (of_job in rewards and not setting_of(settings, "eval.reward"))
    arguments = _below("reward-args", settings) if is_trainings else []
    return text + (f" with {', '.join(f'{name}={value}' for name, value in arguments)}" if arguments else "")


def _below(name: SettingKey, settings: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted((key.removeprefix(f"{name}."), settings[key]) for key in settings if key.startswith(f"{name}."))


def one_reward_fix(scores: str) -> str:
    common = "Give both arms one `eval.reward`"
    return f"{common}." if scores == HELD_OUT else f"{common}, and compare their held-out scores."
