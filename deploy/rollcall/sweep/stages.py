"""Finds the scenario that a job's `from` names, and makes that scenario's work a part of the job's identity."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from rollcall.spec.fingerprints import hash_of_json
from rollcall.spec.lineage import named_job
from rollcall.spec.lookup import setting_of
from rollcall.sweep.axes import Settings
from rollcall.sweep.expand import Point
from rollcall.sweep.identity import Identity

INHERITED = "from "  # begins the place of each input that a job has only through its `from`


def named_scenario(settings: Settings) -> str | None:
    return name if (name := setting_of(settings, "from")) and not named_job(name) else None


def points_named(point: Point, name: str) -> list[Point]:
    """Returns the points of that scenario of the point's entry, whether they are selected or not."""
    return [each for each in point.of_entry if each.scenario.name == name]


def awaited_names(points: Sequence[Point]) -> set[str]:
    return {name for each in points for name in (each.scenario.after, named_scenario(each.settings)) if name}


def upstream(point: Point, name: str) -> set[str]:
    """Names the scenarios that this one waits for, by `after` or `from`, directly or not."""
    found: set[str] = set()
    left = {name}
    while left := awaited_names([each for each in point.of_entry if each.scenario.name in left]) - found:
        found |= left
    return found


@dataclasses.dataclass(frozen=True)
class Stage:
    """Holds what decides the model that a scenario ends with, but for Rollcall's own code."""

    digest: str
    names: dict[str, str]  # this and the next: by their places among the later job's inputs
    inputs: dict[str, str | None]
    files: dict[str, str]

    @classmethod
    def of(cls, parents: Sequence[Identity], halving: object) -> Stage:
        """Builds a stage from its jobs' identities.

        It leaves out the model and the image, which the next job has itself.
        """
        works = {hash_of_json([each.work, [each.names[place] for place in sorted(each.inputs)]]) for each in parents}
        names, inputs = {}, {}
        for each in parents:
            for place in each.inputs.keys() - {"model", "image"}:
                own = place if place.startswith(INHERITED) else f"{INHERITED}{place} {each.names[place]}"
                names[own], inputs[own] = each.names[place], each.inputs[place]
        files = {name: content for each in parents for name, content in each.files.items()}
        return cls(hash_of_json([sorted(works), halving])[:12], names, inputs, files)

    def before(self, identity: Identity) -> Identity:
        """Adds the stage's inputs to a later job's identity, so that it is outdated whenever the stage's jobs are."""
        settings = identity.request["settings"]
        request = identity.request | {"settings": settings | {"from": f"{settings['from']} {self.digest}"}}
        return dataclasses.replace(
            identity,
            request=request,
            names=identity.names | self.names,
            inputs=identity.inputs | self.inputs,
            files=self.files | identity.files,
        )
