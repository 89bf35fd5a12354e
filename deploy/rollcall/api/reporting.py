"""Finds the jobs that a report is asked for, and writes it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollcall.api.halving_report import halving_tables
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.names import namings
from rollcall.cluster.state.selecting import WHY_PRIVATE, is_filter, names_among, select_jobs
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store
from rollcall.config.paths import nearest_existing
from rollcall.config.project import load_project
from rollcall.evidence.report.content import Content, gather
from rollcall.evidence.report.jobs import Job, Surroundings
from rollcall.evidence.report.writing import PAGE, check_destination, write_report
from rollcall.spec import UserError
from rollcall.wording import plural


def report(root: Path, named: Sequence[str], output: Path | None, warn: Callable[[str], None]) -> tuple[Content, Path]:
    """Reports on the `named` sweeps, jobs, entry keys and folders. Returns the content, and the page's path."""
    store = Store.of_project(root)
    folders = [
        target
        for target in named
        if ("/" in target and not is_filter(target)) or (Path(target).is_dir() and not namings(store, target))
    ]
    jobs = [job for folder in folders for job in _jobs_in(Path(folder))]
    names = [Path(folder).resolve().name for folder in folders]
    halvings = []
    if is_submitted := len(folders) < len(named) or not folders:
        ledger = Ledger(store)
        targets = [target for target in named if target not in folders]
        targets = targets if names_among(targets) else [ledger.last_sweep, *targets]
        jobs, names = jobs + _submitted_jobs(ledger, targets, warn), names + targets
        halvings = list(halving_tables(ledger, {job.id: job.state for job in jobs if job.id in ledger.jobs}))
    if private := sum(job.state == "private" for job in jobs):
        if private == len(jobs):
            raise UserError(f"You cannot read any job of {', '.join(names)}. {WHY_PRIVATE}")
        warn(f"The report has no figures of {plural(private, 'job')} that you cannot read. {WHY_PRIVATE}")
    output = output or _writable(store.root / "reports" / _folder_name(names), warn)
    check_destination(output)

    title = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
    distinct = list({job.folder.resolve(): job for job in jobs}.values())
    gates, passed_on = _configured(root)
    surroundings = Surroundings(root, store.root, passed_on)
    content = gather(title, distinct, gates if is_submitted else {}, surroundings, halvings)
    write_report(content, output, root)
    return content, (output / PAGE).absolute()


def _writable(usual: Path, warn: Callable[[str], None]) -> Path:
    """Returns the report's usual folder, or a temporary one for a user who may not write there."""
    nearest = nearest_existing(usual)
    if os.access(nearest, os.W_OK | os.X_OK):
        return usual
    warn(f"You cannot write to {nearest}, so the report goes to a temporary folder. -o names another.")
    return Path(tempfile.mkdtemp(prefix="rollcall-report-"))


def _jobs_in(folder: Path) -> list[Job]:
    specs = [*folder.glob("spec.json")] or sorted(folder.glob("*/spec.json"))
    if not specs:
        raise UserError(f"{folder} is no run folder, and holds none. A run folder has a spec.json.")
    return [Job(spec.parent.name, spec.parent) for spec in specs]


def _submitted_jobs(ledger: Ledger, targets: list[str], warn: Callable[[str], None]) -> list[Job]:
    infos = select_jobs(ledger, targets)
    jobs = [Job(info.id, ledger.store.run(info.id).root, info.key, label=info.label) for info in infos]
    try:
        states = job_states(ledger, infos)
    except UserError as error:  # a copy of the runs on a laptop, say
        warn(f"{error} The report goes by the run folders alone.")
        return jobs
    for job, state in zip(jobs, states, strict=True):
        job.state = state.state
        job.note = "\n".join([state.failure.message, *state.failure.lines]) if state.failure else state.reason or ""
        if state.gate_skipped_by:
            job.note = f"{job.note}\nThe gate before it was skipped by {state.gate_skipped_by}.".lstrip()
    return jobs


def _configured(root: Path) -> tuple[dict[tuple[str, str], dict[str, Any]], list[str]]:
    """Returns the gates, and the variables that runners pass on. Without a valid config, each job's own are used."""
    try:
        project = load_project(root)
        entries, runners = project.entries, project.runners
    except UserError:
        return {}, []
    scenarios = {(entry.key, each.name): each for entry in entries for each in entry.scenarios if each.complete}
    gates = {place: gate for place, each in scenarios.items() if (gate := each.sound(each.mapping).get("gate"))}
    return gates, [name for runner in runners.values() for name in runner.env]


def _folder_name(names: list[str]) -> str:
    return "".join(c if c.isalnum() or c in "-+" else "_" for c in "+".join(names))[:80] or "runs"
