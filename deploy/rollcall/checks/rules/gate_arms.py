"""Both arms of a gate pick jobs of its scenario, no job is in both, and those jobs can pass it."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.checks.gate_needs import arm_settings
from rollcall.checks.hopeless_gates import causes, paired
from rollcall.config.entry import Entry, Scenario
from rollcall.config.problem import BLOCKING, WARNING, Problem, listing
from rollcall.spec.settings import GateSettings
from rollcall.sweep.axes import Settings, flatten
from rollcall.sweep.expand import Point, expand
from rollcall.sweep.select import shown

SEVERITY = BLOCKING
WHY = "A gate that cannot pass would say so only after its jobs have run."


def check(context: Context) -> Iterator[Problem]:
    keys = {point.entry.key for point in context.points if "gate" in point.scenario.mapping}
    for entry in (entry for entry in context.project.entries if entry.key in keys):
        points = expand(context.project, [entry])  # all of them: a submission may select one arm at a time
        for scenario in entry.scenarios:
            if scenario.complete and "gate" in scenario.mapping:
                jobs = [_flat(point) for point in points if point.scenario is scenario]
                found = [*_arms(entry, scenario, jobs), *_unused_image(context, scenario)]
                yield from found or _hopeless(entry, scenario, jobs, context.points)


def _flat(point: Point) -> Settings:
    """Returns a job's flat settings with its entry's `model` and `image`, which an arm may name too."""
    return {"model": point.entry.model, "image": point.entry.image} | flatten(point.settings)


def _unused_image(context: Context, scenario: Scenario) -> Iterator[Problem]:
    gate = scenario.mapping["gate"]
    entry = next((point.entry for point in context.points if point.scenario is scenario), None)
    has_runner = entry and entry.runner in context.project.runners
    if entry and has_runner and "image" in gate["candidate"] and not context.project.uses_container(entry):
        message = f"the gate compares images, but the runner `{entry.runner}` starts no container."
        severity = None if context.submitting else WARNING  # `--set runner=` may yet give it one
        yield Problem(entry.document.key_place(gate, "candidate"), message, "Use one that does.", severity=severity)


def _arms(entry: Entry, scenario: Scenario, jobs: list[Settings]) -> Iterator[Problem]:
    gate, picked = scenario.mapping["gate"], []
    for number, wanted in enumerate(arm_settings(GateSettings(gate), scenario.kind)):
        arm = "candidate" if number else "baseline"
        picked.append({index for index, job in enumerate(jobs) if _has(job, wanted)})
        if not picked[-1]:
            present = dict.fromkeys(_described({key: job.get(key) for key in wanted}) for job in jobs)
            message = f"no job of this scenario has {_described(wanted)}, which the gate's {arm} needs."
            fix = f"Add that to `search-space`, or pick one of {listing(present)}."
            yield Problem(entry.document.key_place(gate, arm), message, fix)
    if any(picked[0] & candidate for candidate in picked[1:]):
        fix = "Give the two arms different values of one setting."
        yield Problem(entry.document.key_place(gate, "candidate"), "a job is in both arms of the gate.", fix)


def _hopeless(entry: Entry, scenario: Scenario, jobs: list[Settings], points: list[Point]) -> Iterator[Problem]:
    """Reports a gate that can never pass.

    Too few steps or seeds are only a warning, unless another scenario would wait for the gate in vain.
    """
    selected = [point for point in points if point.scenario is scenario]
    if not selected:
        return
    submitted, is_whole = [_flat(point) for point in selected], True
    if not selected[0].picked_by:  # `--set` may have changed them
        jobs = submitted
    elif set(map(repr, submitted)) - set(map(repr, jobs)):  # it has, and `--where` leaves the others unknown
        jobs, is_whole = submitted, False
    gate = GateSettings(scenario.mapping["gate"])
    picks = arm_settings(gate, scenario.kind)
    arm = [name for pick in picks for name in pick]
    baselines, *others = ([job for job in jobs if _has(job, pick)] for pick in picks)
    is_awaited = any(each.entry.key == entry.key and each.scenario.after == scenario.name != "" for each in points)
    for candidates in filter(None, others if baselines else ()):
        pairs, unpaired = paired(baselines, candidates, arm)
        found = [unpaired] if unpaired and is_whole else []
        for cause in [*found, *(causes(gate, pairs, arm, scenario.is_training) if pairs else ())]:
            if is_whole or not cause.is_scale:
                place = entry.document.key_place(scenario.mapping, "gate")
                severity = WARNING if cause.is_scale and not is_awaited else None
                yield Problem(place, f"this gate can never pass: {cause.message}", cause.fix, severity=severity)


def _has(job: Settings, wanted: Settings) -> bool:
    return all(job.get(name) == value for name, value in wanted.items())


def _described(settings: Settings) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in settings.items())
