"""Finds submitted jobs, and follows their states and logs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rollcall.cluster.host.slurm import SlurmError
from rollcall.cluster.state.excerpt import ledger_for
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.selecting import names_among, select_jobs
from rollcall.cluster.state.states import JobState, current_states
from rollcall.cluster.state.store import Store
from rollcall.config.users import user_name
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.wording import one_line

Warn = Callable[[str], None]
_MOST_CHOICES = 10
_TICK_S = 0.3
_SLOWEST_POLL_S = 30.0


def find_jobs(
    root: Path, targets: Sequence[str], warn: Warn, to_queue: bool = False, only_reads: bool = False
) -> tuple[Ledger, list[JobInfo]]:
    """Reads the ledger, and selects jobs by sweep, job id or entry key. No target means this user's last sweep.

    With `only_reads`, the ledger may know of no other jobs, and nothing may be queued or cancelled through it.
    """
    store = Store.of_project(root)
    ledger = ledger_for(store, names_among(targets)) if only_reads else Ledger(store)
    for number in ledger.damaged:
        notice = "cannot be read, so its jobs are taken from their batches, without labels. Restore it, or remove it."
        warn(f"{ledger.entry_path(number)} {notice}")
    if not (names_among(targets) or ledger.is_own(sweep := ledger.last_sweep)):
        fact = f"You have submitted nothing here, and the last sweep, {sweep}, is {user_name(ledger.owners[sweep])}'s."
        is_copy = ledger.entry_path(int(sweep.removeprefix("sweep-"))).stat().st_uid == os.getuid()
        if to_queue and not is_copy:
            raise UserError(f"{fact} To run its jobs as your own, name it: `rollcall retry {sweep}`.")
        warn(fact)
    return ledger, select_jobs(ledger, targets)


def among_all(targets: Sequence[str]) -> list[str]:
    """Makes states and settings narrow all jobs, for a command whose default is not the last sweep."""
    return [*targets] if names_among(targets) else ["*", *targets]


def find_job(root: Path, targets: Sequence[str], warn: Warn) -> tuple[Ledger, JobInfo]:
    """Finds the one job that the targets select. A run folder's path will do too, even where no ledger has it."""
    if len(targets) == 1 and "/" in targets[0] and (names_among(targets) or Path(targets[0]).is_dir()):
        folder = RunFolder(Path(targets[0]).expanduser().resolve())
        if not folder.spec.is_file():
            raise UserError(f"{targets[0]} is no run folder: it has no spec.json. Give a job's id, or its folder.")
        spec, name = JobSpec.read(folder.spec), folder.root.name
        ledger = ledger_for(Store(folder.root.parent), [name])
        return ledger, ledger.jobs.get(name) or JobInfo(name, spec.key, spec.name, None, name)
    ledger, jobs = find_jobs(root, targets, warn, only_reads=True)
    if len(jobs) > 1:
        lines = [one_line(f"{job.id} {job.key} {job.label}") for job in jobs[:_MOST_CHOICES]]
        if len(jobs) > _MOST_CHOICES:
            lines.append(f"and {len(jobs) - _MOST_CHOICES:,} more, which `rollcall status` lists")
        asked = " ".join(targets) or ledger.last_sweep
        fact = f"{asked} has {len(jobs):,} jobs. Give the id of one, or add a setting that tells it from the others:"
        raise UserError("\n  ".join([fact, *lines]))
    return ledger, jobs[0]


def poll(ledger: Ledger, jobs: list[JobInfo], warn: Warn) -> Iterator[list[JobState]]:
    """Yields the jobs' states a few times a second, until none is active. Slurm is asked ever more rarely."""
    states = {state.job.id: state for state in current_states(ledger, jobs)}
    started = asked = time.monotonic()
    answering = True
    while active := [state.job for state in states.values() if state.active]:
        yield list(states.values())
        time.sleep(_TICK_S)
        on_slurm = any(ledger.claims[job.id][0].executor == "slurm" for job in active)
        if on_slurm and time.monotonic() - asked < min(1 + (asked - started) / 20, _SLOWEST_POLL_S):
            continue
        try:
            states |= {state.job.id: state for state in current_states(ledger, active)}
            answering = True
        except SlurmError as error:
            if answering:
                warn(f"{error} Still waiting.")
            answering = False
        asked = time.monotonic()
    yield list(states.values())
