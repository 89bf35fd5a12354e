"""A `halving` has arms to rank, at steps that they reach, by a measure that they all log and share."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

from rollcall.checks import gate_needs as needs
from rollcall.checks.context import Context
from rollcall.config.entry import Entry
from rollcall.config.problem import BLOCKING, Problem, listing
from rollcall.spec.eval_sets import Measure, eval_sets, lengths_of, measures
from rollcall.spec.settings import HalvingSettings
from rollcall.spec.typos import nearest
from rollcall.sweep.axes import flatten
from rollcall.sweep.expand import Point
from rollcall.sweep.survivors import is_held_out, places_for, rungs_of

SEVERITY = BLOCKING
WHY = "Arms that cannot be ranked would say so only after they have run, and unlike scores would stop the wrong ones."

Fault = tuple[str, str, str]  # the key of `halving`, the cause and the fix
_OF_A_SET = ("reward_mean", "response_len_mean", "truncated_share", "failures")
_OF_TRAINING = (
    *("rollout/reward_mean", "rollout/response_len_mean", "rollout/truncated_share", "rollout/tied_groups"),
    *("train/loss", "train/grad_norm", "train/logprob_mean", "perf/step_s"),
)
_SHAPING_TRAINING_SCORES = ("data", "temperature", "max-response-len")


def check(context: Context) -> Iterator[Problem]:
    selected = (point for point in context.points if "halving" in point.scenario.mapping and point.scenario.complete)
    for scenario, point in {point.scenario: point for point in selected}.items():
        if scenario.is_training:
            yield from _problems(point.entry, [each for each in point.of_entry if each.scenario is scenario])


def _problems(entry: Entry, points: list[Point]) -> Iterator[Problem]:
    mapping = points[0].scenario.mapping
    rule, place = HalvingSettings(points[0].scenario.halving), entry.document.key_place(mapping, "halving")
    if "gate" in mapping:
        message = "a gate needs all of its scenario's jobs to finish, and `halving` stops some."
        yield Problem(place, message, "Give each a scenario of its own.")
    for key, cause, fix in [*_of_steps(rule, points), *(list(_unlogged(rule, points)) or _unshared(rule, points))]:
        own = entry.document.value_place(mapping["halving"], key) if key in mapping["halving"] else place
        yield Problem(own, cause, fix)


def _of_steps(rule: HalvingSettings, points: list[Point]) -> Iterator[Fault]:
    left = len({repr(sorted(needs.without(flatten(each.settings), needs.REPEAT_SETTINGS).items())) for each in points})
    if left == 1:
        yield "", "`halving` has only one arm to rank, since seeds are averaged.", "Add an axis, such as `lr`."
        return
    fewest = min((steps for point in points if (steps := point.setting("steps")) is not None), default=None)
    for step in rungs_of(rule):
        if fewest is not None and step >= fewest:
            cause = f"`halving` ranks at step {step}, but a job has only {fewest} steps, so nothing is saved."
            yield "at", cause, f"Give only steps below {fewest}, or raise `steps`."
            return
        if left == 1:
            yield "at", f"only one arm is left to rank at step {step}.", "Remove that step, or raise `keep`."
            return
        left = places_for(rule, left)


def _unlogged(rule: HalvingSettings, points: list[Point]) -> Iterator[Fault]:
    """Reports a halving's metric that a job surely does not log. A reward may log parts under names of its own."""
    metric = rule.metric
    for point in points:
        sets, is_sft = eval_sets(point.rl), point.scenario.kind == "sft"
        if is_held_out(rule) and not sets:
            other = "train/loss" if is_sft else "rollout/reward_mean"
            fix = f"Add `eval: {{ data: {{ path: … }} }}`, or give `metric: {other}`."
            yield "metric", f"`halving` ranks by `{metric}`, and a job has no held-out prompts.", fix
            return
        if is_sft and (metric.startswith("eval_initial/") or not needs.may_be_in_sft(metric, sets)):
            yield "metric", f"an `sft` job does not log `{metric}` as it trains.", "Name `eval/loss` or `train/loss`."
            return
        scores = [each.metric() for each in measures(point.rl)]
        known = [*scores, *(f"eval/{f'{name}/' * bool(name)}{end}" for name in {"", *sets} for end in _OF_A_SET)]
        known = [*dict.fromkeys(known if sets else []), *_OF_TRAINING]
        if not is_sft and metric not in known and _is_surely_absent(metric, known, point):
            near = nearest(metric, known)
            fix = f"Did you mean `{near}`?" if near else f"Name one of {listing(known)}."
            yield "metric", f"a job does not log `{metric}` as it trains.", fix
            return


def _is_surely_absent(metric: str, known: list[str], point: Point) -> bool:
    if "/reward/" in f"/{metric}" or (point.setting("data.mix") and re.fullmatch(r"rollout/[^/]+/reward_mean", metric)):
        return False
    is_typo = difflib.get_close_matches(metric[:200], known, cutoff=0.9) or any(k.startswith(metric) for k in known)
    return bool(is_typo) or not metric.startswith(("rollout/", "train/", "perf/"))


def _unshared(rule: HalvingSettings, points: list[Point]) -> Iterator[Fault]:
    kind = needs.HELD_OUT if is_held_out(rule) else needs.TRAINING
    if "reward" not in rule.metric and kind == needs.TRAINING:
        return
    scorers = list(dict.fromkeys(needs.scorer(flatten(point.settings), kind) for point in points))
    if len(scorers) > 1 and (Measure.of(rule.metric) or rule.metric.endswith("reward_mean")):
        fix = "Give all arms one `eval.reward`" + ("." if is_held_out(rule) else ", and rank by `eval/reward_mean`.")
        yield "metric", f"the arms' {kind} scores are of different rewards, {scorers[0]} against {scorers[1]}.", fix
        return
    first, *others = (_measuring(rule, point) for point in points)
    if name := next((name for other in others for name in first | other if first.get(name) != other.get(name)), None):
        fix = f"Give all arms one `{name}`." if is_held_out(rule) else "Rank by `eval/reward_mean`."
        yield "metric", f"the arms differ in `{name}`, so their `{rule.metric}` is not one measure.", fix


def _measuring(rule: HalvingSettings, point: Point) -> dict[str, object]:
    """Returns the flat settings that decide what the metric measures."""
    if not is_held_out(rule):
        return flatten({name: point.settings.get(name) for name in _SHAPING_TRAINING_SCORES})
    found: dict[str, object] = {}
    for name, own in eval_sets(point.rl).items():
        settings = {key: value for key, value in own.mapping.items() if key not in ("interval", "before-training")}
        if point.scenario.kind == "rl":  # a written reply is never cut
            settings["max-response-len"] = lengths_of(own, point.rl)[1]
        found |= flatten({"eval": {"sets": {name: settings}} if name else settings})
    return found
