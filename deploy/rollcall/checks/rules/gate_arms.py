"""Both arms of a gate pick jobs of its scenario, and no job is in both."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.entry import Entry, Scenario
from rollcall.config.problem import BLOCKING, Problem, listing
from rollcall.sweep.axes import Settings, combinations, flatten
from rollcall.sweep.expand import expand
from rollcall.sweep.select import shown

SEVERITY = BLOCKING
WHY = "A gate with nothing to compare cannot pass, and would say so only after its jobs have run."


def check(context: Context) -> Iterator[Problem]:
    for entry in dict.fromkeys(point.entry for point in context.points if "gate" in point.scenario.mapping):
        points = expand(context.project, [entry])  # all of them: a submission may select one arm at a time
        for scenario in entry.scenarios:
            if scenario.complete and "gate" in scenario.mapping:
                yield from _arms(entry, scenario, [flatten(p.settings) for p in points if p.scenario is scenario])


def _arms(entry: Entry, scenario: Scenario, jobs: list[Settings]) -> Iterator[Problem]:
    gate, picked = scenario.mapping["gate"], []
    for arm, wanted in [("baseline", flatten(gate["baseline"]))] + [
        ("candidate", flatten(each)) for each in combinations(gate["candidate"])
    ]:
        picked.append({index for index, job in enumerate(jobs) if all(job.get(k) == v for k, v in wanted.items())})
        if not picked[-1]:
            present = dict.fromkeys(_described({key: job.get(key) for key in wanted}) for job in jobs)
            message = f"no job of this scenario has {_described(wanted)}, which the gate's {arm} needs."
            fix = f"Add that to `search-space`, or pick one of {listing(present)}."
            yield Problem(entry.document.key_place(gate, arm), message, fix)
    if any(picked[0] & candidate for candidate in picked[1:]):
        fix = "Give the two arms different values of one setting."
        yield Problem(entry.document.key_place(gate, "candidate"), "a job is in both arms of the gate.", fix)


def _described(settings: Settings) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in settings.items())
