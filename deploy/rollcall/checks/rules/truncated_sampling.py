"""Training rollouts sample from the whole distribution."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, Problem
from rollcall.spec.settings import RlKey

SEVERITY = BLOCKING
WHY = "The engine renormalises what it keeps and the trainer does not, which biases the gradient."

_UNTRUNCATED: dict[RlKey, float] = {"top-p": 1.0, "top-k": 0}


def check(context: Context) -> Iterator[Problem]:
    for point in (point for point in context.points if point.scenario.kind == "rl"):
        for name, whole in _UNTRUNCATED.items():
            if (value := point.setting(name)) != whole:
                place = point.place_of(name)
                fix = f"Use `{name}: {whole}`, with a lower `temperature` if need be. Evaluation has `eval.{name}`."
                replacement = None if place == point.row_place else str(whole)
                yield Problem(place, f"`{name}: {value}` truncates the sampling.", fix, replacement)
        if point.rl.bad_words:
            fix = "Remove it, and have the reward punish those words. Evaluation has `eval.bad-words`."
            yield Problem(point.place_of("bad-words"), "`bad-words` truncates the sampling.", fix)
