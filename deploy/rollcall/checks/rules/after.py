"""`after` names another scenario of its entry, and no chain of them is a cycle."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, Problem, listing
from rollcall.spec.typos import nearest

SEVERITY = BLOCKING
WHY = "A job that waits for itself, or for nothing that exists, never starts."


def check(context: Context) -> Iterator[Problem]:
    for entry in context.entries:
        waits_for = {scenario.name: scenario.after for scenario in entry.scenarios if scenario.name}
        visited: set[str] = set()
        for scenario in entry.scenarios:
            if not scenario.after:
                continue
            place = entry.document.value_place(scenario.mapping, "after")
            if scenario.after not in waits_for:
                others = [name for name in waits_for if name != scenario.name]
                near = nearest(scenario.after, others)
                fix = f"Name one of {listing(others)}." if others else "Give the scenario to wait for that `name`."
                message = f"`after` names `{scenario.after}`, which is no scenario of this entry."
                yield Problem(place, message, f"Did you mean `{near}`?" if near else fix, near)
            elif cycle := _cycle(scenario.name, waits_for, visited):
                first = next(other for other in entry.scenarios if other.name == cycle[0] and other.after)
                message = f"`after` makes a cycle: {' → '.join(cycle)}."
                yield Problem(entry.document.value_place(first.mapping, "after"), message, "Remove one of its links.")


def _cycle(start: str, waits_for: dict[str, str | None], visited: set[str]) -> list[str]:
    """Finds the cycle that `start` leads into, unless an earlier walk found it."""
    chain: list[str] = []
    name: str | None = start
    while name in waits_for and name not in visited:
        visited.add(name)
        chain.append(name)
        name = waits_for[name]
    return [*chain[chain.index(name) :], name] if name in chain else []
