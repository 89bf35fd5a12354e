"""Compares the selected jobs with those that the base's files gave."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import glob
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rollcall.checks.context import Context
from rollcall.config.entry import Entry
from rollcall.config.git import Git
from rollcall.config.git_edits import Edits
from rollcall.config.project import Project
from rollcall.registry.lock import read_lock
from rollcall.spec import UserError
from rollcall.sweep.expand import Point, TooManyJobsError, expand
from rollcall.sweep.job import Job, build_jobs
from rollcall.sweep.pairing import JobChange, job_changes
from rollcall.sweep.select import Selection, select


@dataclass(frozen=True)
class Comparison:
    base: str
    changes: list[JobChange]
    caveat: str | None = None  # why some of the base's jobs are not known


def compare_with_base(context: Context, selection: Selection, jobs: list[Job]) -> Comparison:
    """Pairs the jobs within whole entries, so that a filter does not make a changed job look new."""
    base, project = context.base, context.project
    assert base
    if not (then := base.project):
        changes = [JobChange(job, "added", ("new entry",)) for job in {job.id: job for job in jobs}.values()]
        return Comparison(base.name, changes)
    keys, today = {job.spec.key for job in jobs}, {entry.key for entry in project.whole.entries}
    faulty = then.faulty_keys
    entries = [
        entry for entry in then.entries if entry.key not in faulty and (entry.key in keys or entry.key not in today)
    ]
    caveat = None
    if faulty & keys or not all(master.document.readable for master in then.masters):
        caveat = f"A master file has faults at {base.name}, so the jobs of its faulty entries count as added."
    try:
        points = expand(then, entries)
    except TooManyJobsError:
        points, caveat = [], f"There are too many jobs at {base.name}, so all of today's count as added."
    resolved = copy.copy(context.resolved)
    with contextlib.suppress(UserError):  # a damaged lock then pinned nothing
        resolved.lock = read_lock(project.root, then.tree)
    old = build_jobs(then, points, resolved, quick=True)

    entire = selection.whole_entries(keys)
    whole = build_jobs(project, select(project, entire), context.resolved, quick=True) if entire else jobs
    asked = _asked_for(context, selection, then, entries, points)
    former = {job.id[:12] for job, point in zip(old, points, strict=True) if _place(point) in asked}
    present = {job.id for job in jobs}
    changes = job_changes(old, whole, Edits(Git(project.root), base.commit))
    kept = [
        each for each in changes if (each.job.id[:12] in former if each.kind == "removed" else each.job.id in present)
    ]
    return Comparison(base.name, kept, caveat)


def _asked_for(
    context: Context, selection: Selection, then: Project, entries: list[Entry], points: list[Point]
) -> set[object]:
    """Finds the base's jobs that the selection would have picked."""
    keys = {
        entry.key
        for entry in entries
        if any(fnmatchcase(entry.key, pattern) for pattern in selection.keys or ["*"])
        and entry.document.path in (selection.configs or [entry.document.path])
    }
    if keys and (selection.where or selection.changed):
        narrowed = dataclasses.replace(selection, keys=[*map(glob.escape, keys)], overrides=())
        try:
            points = select(then, narrowed, context.new_changes)
        except UserError:  # no job matches
            points = []
    return {_place(point) for point in points if point.entry.key in keys}


def _place(point: Point) -> object:
    return point.scenario, repr(point.settings)
