"""Finds, from its jobs' settings alone, why a gate could not pass whatever they measure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollcall.checks import gate_needs as needs
from rollcall.spec.algorithms import is_supervised
from rollcall.spec.eval_sets import Measure, key_of
from rollcall.spec.lineage import named_job
from rollcall.spec.lookup import setting_of
from rollcall.spec.settings import GateSettings
from rollcall.sweep.axes import Settings
from rollcall.sweep.select import shown
from rollcall.wording import plural

Pairs = Sequence[tuple[Settings, Settings]]  # the baseline's flat settings and the candidate's


class Cause(NamedTuple):
    message: str
    fix: str
    is_scale: bool = False  # more steps or seeds would fix it, so a trial run may be meant


def paired(
    baselines: Sequence[Settings], candidates: Sequence[Settings], arm: Sequence[str]
) -> tuple[Pairs, Cause | None]:
    """Pairs the jobs that have the same other settings, and says why some have no partner."""
    sides = [{_outside(job, arm): job for job in jobs} for jobs in (baselines, candidates)]
    pairs = [(job, sides[1][others]) for others, job in sides[0].items() if others in sides[1]]
    for role, ours, theirs in (("baseline", *sides), ("candidate", *sides[::-1])):
        if alone := next((others for others in ours if others not in theirs), None):
            nearest = min(theirs, key=lambda others: len(set(alone) ^ set(others)))
            own = [each for each in alone if each not in nearest] or [f"no {next(iter(set(nearest) - set(alone)))}"]
            message = f"the {role}'s job with {' '.join(own)} has no partner with the same other settings."
            return pairs, Cause(message, "Run both arms with each value, or name that setting in both arms too.")
    return pairs, None


def causes(gate: GateSettings, pairs: Pairs, arm: Sequence[str], is_training: bool) -> Iterator[Cause]:
    jobs = [job for pair in pairs for job in pair]
    if is_supervised(jobs[0]) and (lack := _not_in_sft(gate, jobs)):
        yield lack
        return
    if gate.kind == "kernel" and any(
        [setting_of(job, "logp") for job in pair] != ["native", "fused"] for pair in pairs
    ):
        fix = "Make those its arms, or use a gate of `kind: metrics`."
        yield Cause("it judges a candidate with logp=fused against a baseline with logp=native.", fix)
    for scores in needs.compared_scores(gate):
        for names in ([needs.scorer(job, scores) for job in pair] for pair in pairs):
            if names[0] != names[1]:
                message = f"its arms' {scores} scores are of different rewards, {names[0]} against {names[1]}."
                yield Cause(message, needs.one_reward_fix(scores) if is_training else "Give both arms one `reward`.")
    if not is_training:
        return
    metrics = [each.metric for each in gate.require or ()]
    is_on_evaluations = gate.kind == "paired" or any(name.startswith(("eval/", "eval_initial/")) for name in metrics)
    if is_on_evaluations and not all(setting_of(job, "eval.data.path") or needs.set_names(job) for job in jobs):
        yield Cause("it judges held-out scores, and a job has no `eval.data`.", "Add `eval: { data: { path: … } }`.")
    elif absent := next(filter(None, (_not_logged(metric, job) for metric in metrics for job in jobs)), None):
        yield absent
    min_steps, warm_up = needs.required_steps(gate)
    early = next((name for name in metrics if name.startswith("eval_initial/")), None)
    if early and warm_up:
        yield Cause(f"`{early}` is logged only at the first step, which is warm-up.", "Set `warm-up: 0` in the gate.")
    if early and gate.last:
        yield Cause(f"`{early}` is logged only at the first step, and it judges the last.", "Remove the gate's `last`.")
    least, fewest = max(min_steps, warm_up + 1), min(job.get("steps", math.inf) for job in jobs)
    named = (named_job(setting_of(job, "from") or "") for job in jobs)
    least += max((each[1] or 0 for each in named if each), default=0)  # a parent's steps are not judged
    if gate.kind != "paired" and not fewest:
        yield Cause("it judges steps, and a job has `steps: 0`.", "Use a gate of `kind: paired`.")
    elif gate.kind != "paired" and fewest < least:
        yield Cause(f"it needs {least} steps a job, and one has {fewest}.", f"Set `steps: {least}` or more.", True)
    trains = any(setting_of(job, "steps") != 0 for job in jobs)
    if gate.kind != "kernel" and trains and any(map(needs.is_learned, needs.compared_metrics(gate))):
        seeds: dict[tuple[str, ...], int] = {}
        for baseline, _ in pairs:
            others = _outside(baseline, [*arm, *needs.REPEAT_SETTINGS])
            seeds[others] = seeds.get(others, 0) + 1
        if (count := min(seeds.values())) < needs.FEWEST_SEEDS:
            message = f"it has {plural(count, 'seed')}, and comparing what arms learn takes {needs.FEWEST_SEEDS}."
            yield Cause(message, "Add `seed: [0, 1, 2]` to `search-space`.", True)


def _not_in_sft(gate: GateSettings, jobs: Sequence[Settings]) -> Cause | None:
    if gate.kind != "metrics":
        fix = "Use `kind: metrics`, with `require: [{ metric: eval/loss, is: lower }]`."
        return Cause(f"a `{gate.kind}` gate judges rewards, and an `sft` job has none.", fix)
    for metric in (each.metric for each in gate.require or ()):
        if not all(needs.may_be_in_sft(metric, needs.set_names(job)) for job in jobs):
            return Cause(f"an `sft` job does not log `{metric}`.", "Name `eval/loss`, `train/loss` or `perf/step_s`.")
    return None


def _not_logged(metric: str, job: Settings) -> Cause | None:
    """Finds a held-out score of a set or a k that the job does not have."""
    measure, sets = Measure.of(metric), needs.set_names(job)
    if not measure or measure == Measure():
        return None
    if measure.set not in (sets or [""]):
        meant = " or ".join(f"`{measure._replace(set=name).metric(metric.partition('/')[0])}`" for name in sets or [""])
        return Cause(f"no held-out set of a job logs `{metric}`.", f"Name {meant}.")
    key = key_of(measure.set, "pass-at")
    if measure.k and measure.k not in job.get(key, setting_of(job, "eval.pass-at") or ()):
        return Cause(f"a job does not log `{metric}`.", f"Add {measure.k} to `{key}`.")
    return None


def _outside(job: Settings, arm: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{name}={shown(value)}" for name, value in sorted(needs.settings_outside(job, arm).items()))
