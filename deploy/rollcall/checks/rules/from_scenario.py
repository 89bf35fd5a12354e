"""A `from` that names a scenario names one of its entry that ends with one model, of the job's own kind."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, Problem, listing
from rollcall.spec.typos import nearest
from rollcall.sweep.expand import Point
from rollcall.sweep.stages import named_scenario, points_named, upstream

SEVERITY = BLOCKING
WHY = "A job that waits for a model that never comes, or for one of several, cannot start."


def check(context: Context) -> Iterator[Problem]:
    named = ((point, named_scenario(point.settings)) for point in context.points)
    for point, name in {(each.scenario, each.entry.model, name): (each, name) for each, name in named if name}.values():
        if fault := _fault(point, name):
            yield Problem(point.place_of("from"), *fault)


def _fault(point: Point, name: str) -> tuple[str, str] | None:
    own, scenarios = point.scenario, {each.name: each for each in point.entry.scenarios if each.name}
    if name not in scenarios:
        others = [each for each in scenarios if each != own.name]
        fix = f"Name one of {listing(others)}." if others else "Give the scenario to begin from that `name`."
        fix = f"Did you mean `{near}`?" if (near := nearest(name, others)) else fix
        return f"`from` names `{name}`, which is neither a scenario of this entry nor a whole job id.", fix
    if not scenarios[name].complete:  # the schema rule tells of that
        return None
    parents, before = points_named(point, name), upstream(point, name)
    if own.name in (name, *before):
        return f"`from` makes a cycle: `{name}` cannot end before this scenario has.", "Remove one of its links."
    if not scenarios[name].is_training or any(each.setting("steps") == 0 for each in parents):
        return f"`from` names `{name}`, which has a job that trains nothing.", "Name a scenario that trains."
    if len(parents) > 1 and "halving" not in scenarios[name].mapping:
        fix = "Give it a `halving`, whose winner is then meant, or name one of its jobs by its id."
        return f"`from` names `{name}`, which has {len(parents)} jobs.", fix
    if other := next((each.entry.model for each in parents if each.entry.model != point.entry.model), None):
        fix = "Give both scenarios one `model`, or name a job by its id once it has ended."
        return f"a job of `{name}` trains {other}, and this one is checked as {point.entry.model}.", fix
    if own.after and own.after not in (name, *before):
        cause = f"this scenario would wait for both `{own.after}` and `{name}`, and it can wait for only one."
        return cause, f"Move `after: {own.after}` to `{name}`."
    return None
