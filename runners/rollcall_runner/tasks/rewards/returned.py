"""Reads what a reward returns: a number, a dict with a `score` and other parts, or a list of these for a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rollcall_runner.tasks.rewards.messages import Call
from rollcall_runner.tasks.user_code import excerpt, finite_number

Scored = tuple[float, dict[str, float]]


class Unusable(Exception):
    def __init__(self, value: Any, fix: str) -> None:
        self.cause, self.fix = f"returned {excerpt(value)}", fix


def scores_of(value: Any, call: Call, logged: Mapping[str, Any]) -> list[Scored | None]:
    """Turns what a reward returned into scores. `logged` holds what the reward gave to TRL's `log_metric`."""
    if not call.batch:
        return [_score(value, logged)]
    values = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(values, list | tuple) or len(values) != call.batch:
        raise Unusable(value, f"Return a list with a score for each of the {call.batch} completions.")
    return [None if call.may_abstain and (each is None or each != each) else _score(each, logged) for each in values]


def _score(value: Any, logged: Mapping[str, Any]) -> Scored:
    named = value if isinstance(value, Mapping) else {"score": value}
    if (score := finite_number(named.get("score"))) is None:
        raise Unusable(value, "Return a finite number, or a dict that has one as `score`.")
    numbers = {str(name): finite_number(part) for name, part in {**logged, **named}.items() if name != "score"}
    return score, {name: number for name, number in numbers.items() if number is not None}
