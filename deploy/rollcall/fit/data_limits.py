"""Refuses what cannot work in a job's data mix or held-out sets. A refusal is a setting, a cause and a fix."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.spec.eval_sets import eval_sets, key_of
from rollcall.spec.settings import RlData, RlKey, RlSettings


def data_refusals(settings: RlSettings) -> Iterator[tuple[RlKey, str, str]]:
    data = RlData(settings.mapping.get("data", {}))  # `check` also judges a scenario that lacks it
    if data.path and data.mix:
        yield "data.mix", "`data` has both `path` and `mix`.", "Make that path an item of `mix`, or remove it."
    names = [item.name for item in data.mix or () if item.name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        yield "data.mix", f"two sources of `data.mix` are named `{twice}`.", "Rename one."
    if not settings.steps:
        yield from _without_steps(settings)
    if settings.eval.data and settings.eval.sets:
        yield "eval.sets", "`eval` has both `data` and `sets`.", "Move that `data` into a set of its own."
        return
    for name, own in eval_sets(settings).items():
        setting: RlKey = "eval.sets" if name else "eval.pass-at"
        if not own.data:
            yield setting, f"the held-out set `{name}` has no `data`.", "Add `data: {path: FILE}` to it."
        if (k := max(own.pass_at or [1])) > own.samples_per_prompt:
            cause = f"pass@{k} takes {k} replies to each held-out prompt, and there are {own.samples_per_prompt}."
            yield setting, cause, f"Set `{key_of(name, 'samples-per-prompt')}` to {k} or more."
        if k > 1 and (not own.temperature or own.top_k == 1):
            fix = f"Set `{key_of(name, 'top-k' if own.temperature else 'temperature')}` so that they are sampled."
            yield setting, f"greedy replies are all the same, so pass@{k} would only repeat pass@1.", fix


def _without_steps(settings: RlSettings) -> Iterator[tuple[RlKey, str, str]]:
    if not eval_sets(settings):
        yield (
            "steps",
            "with `steps: 0` the job only evaluates, and it has no `eval`.",
            "Add `eval: {data: {path: FILE}}`.",
        )
    if settings.epochs:
        yield "epochs", "with `steps: 0` the job trains on no epoch.", "Drop `epochs`."
    if settings.rollout_gpus:
        yield "rollout-gpus", "with `steps: 0` there is no trainer, so its GPUs would idle.", "Drop `rollout-gpus`."
