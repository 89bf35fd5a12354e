"""Keeps cancelled the jobs that were cancelled by their ids or settings, until they are asked for."""

from __future__ import annotations

from collections.abc import Sequence

from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.selecting import is_filter
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.cluster.submit.submission import Submission, dropped_among
from rollcall.spec import JobSpec
from rollcall.spec.fingerprints import canonical_json
from rollcall.sweep.edits import LENGTHS, stated_settings
from rollcall.sweep.identity import Identity
from rollcall.sweep.job import Job
from rollcall.wording import plural

UNDER_WAY = ("pending", "running")
_MOST_NAMED = 3


def singled_out(ledger: Ledger, targets: Sequence[str], jobs: list[JobInfo]) -> set[str]:
    """Returns the selected jobs that the targets pick for what they are, and not as part of a sweep or an entry."""
    if any(is_filter(target) and target not in UNDER_WAY for target in targets):
        return {job.id for job in jobs}
    prefixes = tuple(target for target in targets if target not in ledger.sweeps)
    return {job.id for job in jobs if job.id.startswith(prefixes)}


def keep_dropped_arms(submission: Submission, jobs: list[Job]) -> None:
    """Keeps a job that the user cancelled by name in the place of the new one that an edit has made of it."""
    ledger, current = submission.ledger, {job.id for job in jobs}
    new = [job for job in jobs if job.id not in ledger.claims]
    keys = {job.spec.key for job in new}
    earlier = [job.id for job in ledger.jobs.values() if job.key in keys and job.id not in current]
    if not (dropped := dropped_among(ledger, earlier)):
        return
    specs = StoredSpecs(ledger)
    newest = {_arm(spec): ledger.jobs[job_id] for job_id in earlier if (spec := specs.get(job_id))}
    states = job_states(ledger, [job for job in newest.values() if job.id in dropped])
    cancelled = {state.job for state in states if state.state == "cancelled" or state.stopping}
    kept = {job.id: old for job in new if (old := newest.get(_arm(job.spec))) and old in cancelled}
    if 0 < len(kept) < len(jobs) and len(set(kept.values())) == len(kept):
        submission.substitute(kept)


def dropped_text(submission: Submission) -> str:
    if not (jobs := submission.left_cancelled):
        return ""
    ledger = submission.ledger
    is_last = set(ledger.sweeps[ledger.last_sweep]).issuperset(job.id for job in jobs)
    named = "cancelled" if is_last and len(jobs) > _MOST_NAMED else " ".join(job.id for job in jobs)
    return f" {plural(len(jobs), 'job')} cancelled by id or settings will stay so until `rollcall retry {named}`."


def _arm(spec: JobSpec) -> str:
    identity = Identity.of(spec)
    settings = {name: value for name, value in stated_settings(identity).items() if name not in LENGTHS}
    names = {place: name for place, name in identity.names.items() if place != "parent"}
    return canonical_json([spec.precision, spec.framework, names, settings])
