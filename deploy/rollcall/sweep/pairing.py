"""Pairs today's jobs with those of an earlier commit, and says what has become of each."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from rollcall.config.git_edits import Edits
from rollcall.sweep.axes import flatten
from rollcall.sweep.job import PROVISIONAL, Job
from rollcall.sweep.select import shown

ChangeKind = Literal["added", "invalidated", "kept", "removed"]
CHANGE_KINDS: tuple[ChangeKind, ...] = get_args(ChangeKind)
_LONGEST_VALUE = 60
_OVERLAY = "images/overlay*.txt"


@dataclass(frozen=True)
class JobChange:
    job: Job  # of the base, if it was removed
    kind: ChangeKind
    causes: tuple[str, ...] = ()


def job_changes(old: list[Job], new: list[Job], edits: Edits) -> list[JobChange]:
    """Lists `new` in its order, then what was removed. `old` has the base's configs, but today's other files."""
    old, new = (list({job.id: job for job in jobs}.values()) for jobs in (old, new))
    then, now = _Scenarios(old), _Scenarios(new)

    def renamed(job: Job) -> Hashable:
        """Returns a key that survives a rename, since it leaves out the names that only one side has."""
        key, scenario = job.spec.key, _scenario(job)
        shared = {"key": key in then.keys and key in now.keys, "name": scenario in then.jobs and scenario in now.jobs}
        names = {part: each for part, each in job.identity.names.items() if shared.get(part, True)}
        return job.identity.work, *sorted(names.items())

    axes = {scenario: sorted(then.axes(scenario) | now.axes(scenario)) for scenario in (*then.jobs, *now.jobs)}

    def place_on_axes(job: Job) -> Hashable:
        facts = _facts(job)
        return _scenario(job), *(facts.get(name) for name in axes[_scenario(job)])

    former: dict[str, Job] = {}
    for key in (lambda job: job.id, renamed, place_on_axes):
        old = _pair(old, [job for job in new if job.id not in former], key, former)

    def cause(job: Job, other: _Scenarios, word: str) -> tuple[str, ...]:
        if job.spec.key not in other.keys:
            return (f"{word} entry",)
        if (scenario := _scenario(job)) not in other.jobs:
            return (f"{word} scenario",)
        facts = _facts(job)
        values = [f"{name}={_cut(facts.get(name))}" for name in axes[scenario] if other.lacks(scenario, name, facts)]
        return (f"{word} {' '.join(values) or 'combination'}",)

    overlay, changes = edits.matching(_OVERLAY), []
    for job in new:
        if job.id not in former:
            changes.append(JobChange(job, "added", cause(job, then, "new")))
        elif causes := tuple(dict.fromkeys(_causes(former[job.id], job, edits, overlay))):
            changes.append(JobChange(job, "invalidated", causes))
        else:
            changes.append(JobChange(job, "kept"))
    return changes + [JobChange(_as_it_was(job, edits, overlay), "removed", cause(job, now, "dropped")) for job in old]


class _Scenarios:
    """Groups one side's jobs by entry, kind and name."""

    def __init__(self, jobs: list[Job]) -> None:
        self.keys = {job.spec.key for job in jobs}
        self.jobs: dict[tuple[str, str, str], list[Job]] = {}
        for job in jobs:
            self.jobs.setdefault(_scenario(job), []).append(job)
        self._values: dict[tuple[str, str, str], dict[str, set[str | None]]] = {}

    def values(self, scenario: tuple[str, str, str]) -> dict[str, set[str | None]]:
        if scenario not in self._values:
            facts = [*map(_facts, self.jobs.get(scenario, ()))]
            self._values[scenario] = {name: {each.get(name) for each in facts} for name in set().union(*facts)}
        return self._values[scenario]

    def axes(self, scenario: tuple[str, str, str]) -> set[str]:
        return {name for name, values in self.values(scenario).items() if len(values) > 1}

    def lacks(self, scenario: tuple[str, str, str], name: str, facts: dict[str, str]) -> bool:
        return facts.get(name) not in self.values(scenario).get(name, {None})


def _scenario(job: Job) -> tuple[str, str, str]:
    return job.spec.key, job.spec.scenario, job.spec.name


def _facts(job: Job) -> dict[str, str]:
    return {name: shown(value) for name, value in flatten(job.spec.settings).items()}


def _pair(old: list[Job], new: list[Job], key: Callable[[Job], Hashable], former: dict[str, Job]) -> list[Job]:
    """Notes in `former` the partner of each new job that has one, and returns the old jobs that are left."""
    waiting: dict[Hashable, deque[Job]] = defaultdict(deque)
    for job in old:
        waiting[key(job)].append(job)
    for job in new:
        if partners := waiting.get(key(job)):
            former[job.id] = partners.popleft()
    left = {job.id for partners in waiting.values() for job in partners}
    return [job for job in old if job.id in left]


def _causes(old: Job, new: Job, edits: Edits, overlay: list[str]) -> Iterator[str]:
    then, now = old.identity, new.identity
    if then.work != now.work:
        asked, shown_then, shown_now = [_request(job) for job in (old, new)], _facts(old), _facts(new)
        for name in sorted(name for name in {*asked[0], *asked[1]} if asked[0].get(name) != asked[1].get(name)):
            yield _step(name, shown_then.get(name, asked[0].get(name)), shown_now.get(name, asked[1].get(name)))
    if then.names["runner"] != now.names["runner"]:
        yield _step("runner", then.names["runner"], now.names["runner"])
    for place in sorted({*then.inputs, *now.inputs}):
        names, contents = (then.names.get(place), now.names.get(place)), (then.inputs.get(place), now.inputs.get(place))
        if names[0] != names[1]:
            is_same = edits.is_renamed(*names) if all(names) and place != "image" else None
            if not (all(contents) and contents[0] == contents[1] if is_same is None else is_same):
                yield _step(place, *((old.spec.image, new.spec.image) if place == "image" else names))
        elif all(contents) and contents[0] != contents[1]:
            yield (
                f"the digest of {new.spec.image} changed" if place == "image" else f"the revision of {names[1]} changed"
            )
    yield from (f"{name} changed" for name in _edited_files(new, edits, overlay) if name in _files(old, overlay))


def _request(job: Job) -> dict[str, str]:
    request = job.identity.request
    stated = flatten(request["settings"]) | {name: request[name] for name in ("precision", "framework")}
    return {name: shown(value) for name, value in stated.items()}


def _files(job: Job, overlay: list[str]) -> list[str]:
    identity = job.identity
    inputs = [identity.names[place] for place in identity.inputs if place != "image"]
    return [*inputs, *identity.files, *(overlay if "overlay" in identity.code else ())]


def _edited_files(job: Job, edits: Edits, overlay: list[str]) -> list[str]:
    return [name for name in _files(job, overlay) if name in overlay or edits.has_changed(name)]


def _as_it_was(job: Job, edits: Edits, overlay: list[str]) -> Job:
    """Marks a base job's id as provisional if its files were edited since, because the id hashes today's files."""
    if job.provisional or not _edited_files(job, edits, overlay):
        return job
    return dataclasses.replace(job, spec=dataclasses.replace(job.spec, id=job.id + PROVISIONAL))


def _step(name: str, then: str | None, now: str | None) -> str:
    return f"{name}: {_cut(then)} -> {_cut(now)}"


def _cut(text: str | None) -> str:
    half = _LONGEST_VALUE // 2
    return (text or "none") if len(text or "") <= _LONGEST_VALUE + 3 else f"{str(text)[:half]}...{str(text)[-half:]}"
