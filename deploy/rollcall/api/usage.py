"""Adds up the GPU-hours and the disk that jobs have really used."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollcall.api.following import Warn, among_all, find_jobs
from rollcall.api.sweeps import names_of_sweeps
from rollcall.cluster.host.records import names_in
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.selecting import names_among
from rollcall.cluster.state.store import Store
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.evidence.usage import files_below
from rollcall.evidence.usage_sums import JobUse, Used, added_up, by_entry, by_user, costliest_first
from rollcall.wording import plural


@dataclass(frozen=True)
class Usage:
    total: Used
    sweeps: list[Used]  # oldest first; a job that is in several counts in each
    entries: list[Used]  # these and the next two come costliest first
    users: list[Used]  # an attempt counts for who ran it, and a file for its owner
    jobs: list[Used]
    other_bytes: dict[str, int]  # what else the runs folder holds; empty where targets were given


def measure_usage(root: Path, targets: Sequence[str], warn: Warn) -> Usage:
    """Measures the jobs of `targets`. Without any, it measures all that the runs folder holds."""
    store = Store.of_project(root)
    if targets:
        ledger, infos = find_jobs(root, among_all(targets), warn)
        ids = [info.id for info in infos]
        named = [ledger.sweep_of(target) for target in names_among(targets)]
        wanted = set(named) if all(named) else None
    else:
        ledger, wanted = Ledger(store), None
        ids = [*ledger.jobs, *sorted(name for name in names_in(store.root) if _is_stray_run(ledger, name))]
    jobs = _measured(ledger, ids, warn)
    names = names_of_sweeps(ledger)
    sweeps = [
        added_up(sweep, its, " ".join(names.get(sweep, ())))
        for sweep, all_ids in ledger.sweeps.items()
        if (sweep in wanted if wanted else sweep not in ledger.retries)
        and (its := [jobs[job_id] for job_id in all_ids if job_id in jobs])
    ]
    labels = {info.id: f"{info.key} {info.label}".strip() for info in map(ledger.jobs.get, jobs) if info}
    return Usage(
        total=added_up("total", jobs.values()),
        sweeps=sweeps,
        entries=by_entry(jobs.values()),
        users=by_user(jobs.values()),
        jobs=costliest_first(added_up(job_id, [job], labels.get(job_id, job.key)) for job_id, job in jobs.items()),
        other_bytes={} if targets else _other_bytes(store, jobs),
    )


def _is_stray_run(ledger: Ledger, name: str) -> bool:
    """Detects a run folder that was copied here, or has outlived the ledger."""
    try:
        return name not in ledger.jobs and ledger.store.run(name).spec.is_file()
    except OSError:
        return False


def _measured(ledger: Ledger, ids: list[str], warn: Warn) -> dict[str, JobUse]:
    specs, started = StoredSpecs(ledger), set(names_in(ledger.store.root))
    ids, jobs = [job_id for job_id in ids if job_id in started], {}
    for job_id in ids:
        with contextlib.suppress(OSError):
            if spec := specs.get(job_id):
                jobs[job_id] = JobUse(ledger.store.run(job_id), spec)
    if unread := len(ids) - len(jobs):
        warn(f"Left out: {plural(unread, 'job')} that you cannot read, being private or damaged.")
    return jobs


def _other_bytes(store: Store, jobs: dict[str, JobUse]) -> dict[str, int]:
    counted = {identity for job in jobs.values() for identity in job.linked}
    places = {"snapshots and state": store.ledger.parent, "image cache": store.cache}
    places |= {"compile caches": store.compiled, "exports": store.exports, "reports": store.root / "reports"}
    sizes = {}
    for name, folder in places.items():
        sizes[name] = sum({f.identity: f.size for f in files_below(folder) if f.identity not in counted}.values())
    return {name: size for name, size in sizes.items() if size}
