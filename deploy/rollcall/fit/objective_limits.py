"""Settings of the objective and the learning rate that contradict each other, or would silently do nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction

from rollcall.spec import UserError
from rollcall.spec.algorithms import ALGORITHMS, NO_REWARD, Objective, is_supervised
from rollcall.spec.eval_sets import eval_sets, key_of
from rollcall.spec.lookup import planned_steps, setting_of
from rollcall.spec.settings import RlKey, RlSettings
from rollcall.spec.typos import did_you_mean

Refusals = Iterator[tuple[RlKey, str, str]]  # the setting to look at, the cause and the fix
WHOLE_REWARD = "score"


def objective_refusals(settings: RlSettings) -> Refusals:
    yield from _of_schedule(settings)
    yield from _of_idle_steps(settings, planned_steps(settings.mapping))
    if is_supervised(settings.mapping):
        return
    yield from _of_loss(settings)
    yield from _of_resampling(settings)
    yield from _of_distilling(settings) if Objective.of(settings).distills else _of_comparing(settings)
    yield from _of_held_out_scores(settings)


def checked_steps(settings: RlSettings, prompts: int) -> int:
    """With `epochs`, the last step is filled up from the next epoch, and `steps` counts only where it was given."""
    if not settings.epochs:
        return settings.steps
    steps = math.ceil(Fraction(str(settings.epochs)) * prompts / settings.prompts_per_step)
    steps = min(steps, setting_of(settings.mapping, "steps") or steps)
    for _, cause, fix in _of_idle_steps(settings, steps):
        raise UserError(f"{cause} {fix}")
    return steps


def _of_idle_steps(settings: RlSettings, steps: int | None) -> Refusals:
    schedule = settings.lr_schedule
    if steps and schedule.decay != "none" and schedule.steps and steps > schedule.steps and not schedule.min_lr:
        cause = f"the rate is 0 after step {schedule.steps}, but the job has {steps} steps."
        yield "lr-schedule.steps", cause, f"Raise `lr-schedule.steps` to {steps}, or set `lr-schedule.min-lr`."


def named_parts(settings: RlSettings) -> list[str]:
    """Lists the parts that are a whole reward each. A function of the user's may return further ones."""
    names = list(settings.rewards or [settings.reward])
    functions = [name.rpartition(":")[2] for name in names]
    return [own if functions.count(own) == 1 else name for name, own in zip(names, functions, strict=True)]


def _of_schedule(settings: RlSettings) -> Refusals:
    schedule = settings.lr_schedule
    if schedule.decay == "none":
        if schedule.steps or schedule.min_lr:
            idle: RlKey = "lr-schedule.steps" if schedule.steps else "lr-schedule.min-lr"
            yield idle, f"`{idle}` does nothing without a decay.", "Drop it, or add `decay: cosine`."
        return
    if not schedule.steps:
        cause = "a decay needs its own `steps`, so that the rates stay the same if the job is given more."
        steps = max(planned_steps(settings.mapping) or 500, schedule.warm_up + 1)
        yield "lr-schedule.decay", cause, f"Add `steps: {steps}` to `lr-schedule`."
    elif schedule.steps <= schedule.warm_up:
        cause = f"a warm-up of {schedule.warm_up} leaves none of the schedule's {schedule.steps} steps to the decay."
        yield "lr-schedule.steps", cause, "Raise `lr-schedule.steps`, which counts both."
    if schedule.min_lr > settings.lr:
        yield "lr-schedule.min-lr", f"min-lr {schedule.min_lr:g} is above lr {settings.lr:g}.", "Lower it."


def _of_loss(settings: RlSettings) -> Refusals:
    if settings.dual_clip and settings.loss:
        yield "dual-clip", "`dual-clip` is part of the loss that `loss` replaces.", "Drop it, and clip in your own."
    elif settings.dual_clip and ALGORITHMS[settings.algorithm].clips == "weight":
        cause = f"`{settings.algorithm}` bounds every token's weight by `clip-high`, so `dual-clip` does nothing."
        yield "dual-clip", cause, "Drop it."
    if settings.loss_args and not settings.loss:
        yield "loss-args", "`loss-args` does nothing without `loss`.", "Drop it, or set `loss: module:function`."
    masks = settings.importance_correction == "masked"
    if (masks or settings.importance_floor) and not settings.importance_cap:
        idle: RlKey = "importance-correction" if masks else "importance-floor"
        yield idle, f"`{idle}` does nothing without `importance-cap`.", "Drop it, or set `importance-cap: 2`."
    elif masks and settings.importance_cap <= 1:
        cause = f"a mask at {settings.importance_cap:g} would drop tokens on which the trainer and the engine agree."
        yield "importance-cap", cause, "Raise `importance-cap` above 1."


def _of_distilling(settings: RlSettings) -> Refusals:
    if not settings.teacher:
        yield "algorithm", "`distill` has no model to learn from.", "Add `teacher`, with a Hub name or a folder."
    idle: dict[RlKey, tuple[object, str]] = {
        "kl-coef": (settings.kl_coef, "the teacher takes the starting model's place"),
        "resample-tied": (settings.resample_tied, "no group ties, since the teacher judges each token"),
        "routing-replay": (settings.routing_replay, "the teacher has other experts than the engine"),
    }
    for name, (is_set, cause) in idle.items():
        if is_set:
            yield name, f"`{name}` does not go with `distill`: {cause}.", "Drop it."


def _of_comparing(settings: RlSettings) -> Refusals:
    """Judges a job that learns by comparing a prompt's rewards. The user's own loss may need none."""
    if settings.teacher:
        yield "teacher", f"`{settings.algorithm}` has no use for a `teacher`.", "Drop it, or set `algorithm: distill`."
    if settings.loss or not settings.steps:
        return
    if settings.samples_per_prompt == 1:
        cause = f"`{settings.algorithm}` compares a prompt's samples, so with one nothing would be learned."
        yield "samples-per-prompt", cause, "Raise it to 2 or more."
    mix = setting_of(settings.mapping, "data.mix") or ()  # a scenario that lacks `data` is judged too
    has_other_scorer = settings.environment or any("reward" in source for source in mix)
    if settings.reward == NO_REWARD and not has_other_scorer:
        yield "reward", f"without a reward, `{settings.algorithm}` would learn nothing.", "Name one, such as `math`."


def _of_held_out_scores(settings: RlSettings) -> Refusals:
    if settings.reward == NO_REWARD and not settings.environment:
        for name in [name for name, own in eval_sets(settings).items() if not own.reward][:1]:
            fix = f"Set `{key_of(name, 'reward')}`, or drop `eval`."
            yield "eval", "the job has no reward to score the held-out prompts with.", fix


def _of_resampling(settings: RlSettings) -> Refusals:
    if not (part := settings.resample_on):
        return
    if not settings.resample_tied:
        fix = "Drop it, or set `resample-tied: 4`."
        yield "resample-on", "`resample-on` does nothing without `resample-tied`.", fix
    parts = [*named_parts(settings), WHOLE_REWARD, *["environment"] * bool(settings.environment and settings.rewards)]
    if part not in parts and not any(":" in name for name in settings.rewards or [settings.reward]):
        cause = f"the reward has no part `{part}` to judge ties by.{did_you_mean(part, parts)}"
        yield "resample-on", cause, f"Name one of {', '.join(parts)}."
