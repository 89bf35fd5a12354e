"""Finds, for each new job, the earlier job whose checkpoint it could go on from."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rollcall.checks.gate_needs import arm_settings
from rollcall.cluster.state.inheritance import saved_steps
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.spec import JobSpec
from rollcall.spec.lineage import Link, parent_of
from rollcall.spec.settings import GateSettings
from rollcall.sweep import edits
from rollcall.sweep.changes import Changes, Comparer
from rollcall.sweep.identity import PARENT, Identity
from rollcall.sweep.job import Job


class Ancestor(NamedTuple):
    link: Link
    spec: JobSpec


@dataclass
class Choices:
    taken: Ancestor | None = None  # an earlier submission continued this very job from it
    exact: Ancestor | None = None  # going on from it cannot change the result
    edited: Ancestor | None = None  # it can, so the user decides


@dataclass(eq=False)
class _Old:
    spec: JobSpec
    identity: Identity
    order: int
    state: JobState = field(init=False)

    @functools.cached_property
    def stated(self) -> dict[str, object]:
        return edits.stated_settings(self.identity)


class _Relative(NamedTuple):
    old: _Old
    names: list[str]  # of the settings that differ

    @property
    def distance(self) -> int:
        return len(set(self.names) - edits.LENGTHS)


class Ancestors:
    """Finds the earlier job whose checkpoint a new job can go on from.

    With `eagerly`, running jobs count as parents across an edit too, and jobs that were queued before count as new.
    """

    def __init__(self, ledger: Ledger, comparer: Comparer, eagerly: bool) -> None:
        self._ledger, self._comparer, self._eagerly = ledger, comparer, eagerly
        self._steps = functools.cache(lambda job_id: saved_steps(ledger.store.run(job_id)))
        self._reads_length = functools.cache(edits.reads_length)
        self._order = {job_id: number for number, job_id in enumerate(ledger.jobs)}

    def of(self, jobs: list[Job]) -> dict[str, Choices]:
        jobs = [job for job in jobs if _trains(job.spec)]
        current, found = {job.id for job in jobs}, {}
        olds = self._earlier_jobs(jobs, current)
        relatives = {job.id: list(_relatives(job, olds[job.spec.rl.seed], current)) for job in jobs}
        jobs = [job for job in jobs if relatives[job.id]]
        every = {each.old.spec.id: each.old for job in jobs for each in relatives[job.id]}
        ids = [*every, *(job.id for job in jobs if job.id in self._ledger.jobs)]
        states = job_states(self._ledger, [self._ledger.jobs[each] for each in ids]) if ids else []
        for old, state in zip(every.values(), states, strict=False):
            old.state = state
        under_way = {state.job.id for state in states if state.active or state.state in ("succeeded", "private")}
        nearest: dict[_Old, int] = {}  # one job's work is not offered to the other arms of its scenario
        for each in (each for job in jobs for each in relatives[job.id]):
            nearest[each.old] = min(each.distance, nearest.get(each.old, each.distance))
        for job in jobs:
            its = sorted(relatives[job.id], key=lambda each: (each.distance, -each.old.order))
            choices = found[job.id] = Choices(taken=self._taken(job, its))
            if choices.taken or job.id in under_way or self._steps(job.id) or self._is_done(job, its):
                continue
            choices.exact = max(self._exact(job, its), key=lambda each: each.link.step or float("inf"), default=None)
            if self._eagerly or job.id not in self._ledger.claims:
                near = [each for each in its if each.distance == nearest[each.old] and each.old.spec.id not in current]
                choices.edited = self._edited(job, near, choices.exact)
        return found

    def _earlier_jobs(self, jobs: list[Job], current: Collection[str]) -> dict[int, list[_Old]]:
        """Groups the earlier jobs that may be parents by seed, since another seed is an experiment of its own."""
        keys, specs = {job.spec.key for job in jobs}, StoredSpecs(self._ledger)
        longest = max((job.spec.rl.steps for job in jobs if job.id not in self._ledger.claims), default=0)
        found: dict[int, list[_Old]] = defaultdict(list)
        for info in self._ledger.jobs.values() if jobs else ():
            is_near = info.key in keys or not self._comparer.has_entry(info.key)
            may_lead = info.id not in current or (info.steps or 0) < longest
            if is_near and may_lead and (spec := specs.get(info.id)) and _trains(spec):
                found[spec.rl.seed].append(_Old(spec, Identity.of(spec), self._order[info.id]))
        return found

    def _changes(self, job: Job, old: _Old) -> Changes | None:
        """Says how an earlier job's inputs differ, or returns None if it has another model or scenario."""
        if any(getattr(old.spec, name) != getattr(job.spec, name) for name in ("scenario", "precision", "framework")):
            return None
        as_asked = dataclasses.replace(job.identity, request=old.identity.request)
        changes = self._comparer.changes(old.spec, self._ledger.store.run(old.spec.id), as_asked)
        return changes if changes and not changes.of_model else None

    def _is_same(self, job: Job, old: _Old) -> bool:
        return bool((changes := self._changes(job, old)) and not changes.text)

    def _taken(self, job: Job, relatives: list[_Relative]) -> Ancestor | None:
        for old, names in relatives:
            is_newer = old.order > self._order.get(job.id, -1)
            link = parent_of(old.spec) if not names and is_newer and PARENT in old.identity.names else None
            if link and job.going_on(link, is_own_work=True).id == old.spec.id and self._is_same(job, old):
                return Ancestor(link, old.spec)
        return None

    def _is_done(self, job: Job, relatives: list[_Relative]) -> bool:
        """Says whether an earlier job has done all that this one asks for, which is for `Repeats` to settle."""
        return any(
            self._is_same(job, old) if old.state.active else self._changes(job, old)
            for old, names in relatives
            if not names and (old.state.active or old.state.state == "succeeded")
        )

    def _exact(self, job: Job, relatives: list[_Relative]) -> Iterator[Ancestor]:
        compared = _compared_settings(job) - edits.LENGTHS  # an arm that is another's copy would measure nothing
        for old, names in relatives:
            if not (names and compared.isdisjoint(names) and edits.cannot_matter(old.spec, job.spec, names)):
                continue
            steps = [step for step in self._steps(old.spec.id) if edits.has_room_for(old.spec, job.spec, step)]
            is_awaited = (
                old.state.active and self._can_wait_for(old.spec, job) and bool(edits.LENGTHS.intersection(names))
            )
            if edits.LENGTHS.intersection(names) and self._reads_length(job.spec.project_dir, *job.identity.files):
                continue
            if (steps or is_awaited) and self._is_same(job, old):
                link = edits.link_to("extended", old.spec, None if is_awaited else max(steps), job.spec, Changes())
                yield Ancestor(link, old.spec)

    def _can_wait_for(self, old: JobSpec, job: Job) -> bool:
        """Says whether it will end with a checkpoint that the job can use, having passed the job's gate too."""
        claim, _ = self._ledger.claims[old.id]
        is_through_gate = not job.after or (claim.after == job.after and not claim.gate_skipped_by)
        last = old.setting("steps") or 0
        return is_through_gate and bool(old.rl.save_interval) and edits.has_room_for(old, job.spec, last)

    def _edited(self, job: Job, relatives: list[_Relative], exact: Ancestor | None) -> Ancestor | None:
        """Finds a parent across an edit.

        Only the nearest job that saved or ended counts, so old failures are not offered.
        """
        for old, names in relatives:
            step, has_ended = max(self._steps(old.spec.id), default=0), old.state.state == "succeeded"
            is_other_arm = set(job.siblings.picked_by).intersection(names) - edits.LENGTHS
            if not (step or has_ended) or is_other_arm or not (changes := self._changes(job, old)):
                continue
            is_further = step > ((exact.link.step or step) if exact else 0)
            has_work = edits.has_room_for(old.spec, job.spec, step + has_ended)
            has_work &= not (has_ended and job.spec.rl.epochs and edits.LENGTHS.isdisjoint(names))
            if is_further and has_work and (names or changes.text) and (self._eagerly or not old.state.active):
                return Ancestor(edits.link_to("continued", old.spec, step, job.spec, changes), old.spec)
            break
        return None


def _trains(spec: JobSpec) -> bool:
    return spec.is_training and spec.rl.steps > 0


def _relatives(job: Job, olds: list[_Old], current: Collection[str]) -> Iterator[_Relative]:
    """Yields the earlier jobs that a job may go on from.

    One that the config still has counts only if just its length differs.
    """
    stated = edits.stated_settings(job.identity) if olds else {}
    for old in olds:
        names = edits.edited_settings(old.stated, stated)
        is_listed = old.spec.id in current and not (names and edits.LENGTHS.issuperset(names))
        if "from" not in names and not is_listed:
            yield _Relative(old, names)


def _compared_settings(job: Job) -> set[str]:
    arms = arm_settings(GateSettings(job.gate), job.spec.scenario) if job.gate else []
    return job.siblings.varying.union(*arms)
