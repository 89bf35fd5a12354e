"""This is the Python API, which docs/python.md describes. Each method does what the command of its name does."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.api.cleaning import Cleaning, clean, plan_cleaning
from rollcall.api.dialogue import Blocked, Dialogue
from rollcall.api.dropping import singled_out
from rollcall.api.exporting import Export, export_job
from rollcall.api.following import find_job, find_jobs, poll
from rollcall.api.options import Options
from rollcall.api.paths import project_path
from rollcall.api.planning import make_plan
from rollcall.api.results import Result, results_of
from rollcall.api.samples import Wanted, read_samples
from rollcall.api.submitting import Draft, blockage_texts, draft_retry, draft_submission, refusal_texts
from rollcall.api.sweeps import PastSweep, list_sweeps
from rollcall.api.usage import Usage, measure_usage
from rollcall.checks.finding import Finding
from rollcall.checks.review import review
from rollcall.checks.rules import RULES
from rollcall.checks.submission import plan_jobs
from rollcall.cluster.state.selecting import NoneSelected
from rollcall.cluster.state.states import job_states
from rollcall.cluster.submit.cancelling import cancel
from rollcall.config.paths import find_root
from rollcall.config.project import load_project
from rollcall.spec import UserError
from rollcall.sweep.job import Job
from rollcall.sweep.pairing import JobChange
from rollcall.sweep.select import Selection, shown

_log = logging.getLogger("rollcall")
_log.addHandler(logging.NullHandler())  # otherwise Python prints warnings that nobody has asked for


@dataclass(frozen=True)
class Sweep:
    """Says what a submission did. Its `name`, such as `sweep-3`, selects its jobs in other calls and commands."""

    name: str
    jobs: list[str]  # the ids of all of its jobs, including those that had finished or were queued already
    queued: list[str]  # the ids of those that this call queued
    findings: list[Finding]  # warnings and notes
    notes: list[str]  # what the command would have printed


def load(folder: str | Path | None = None) -> Project:
    """Opens the project in `folder`. By default it is looked for in the current folder and above."""
    root = find_root(Path.cwd()) if folder is None else Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"{folder}: there is no such folder.")
    load_project(root)
    return Project(root)


@dataclass(frozen=True)
class Project:
    """Stands for a project's folder. Every call reads its files anew, and so sees the edits made since the last one."""

    root: Path

    def check(self, *, base: str | None = None, offline: bool = False, strict: bool = False) -> list[Finding]:
        """Runs every rule, and returns the findings. A blocking one is returned too, not raised."""
        return review(self.root, RULES, [], base, offline=offline, strict=strict).findings

    def plan(
        self,
        *keys: str,
        where: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
        configs: Sequence[str | Path] = (),
        changed: bool = False,
    ) -> list[Job]:
        """Lists the jobs of the entries that match `keys`, without network or cluster."""
        plan = plan_jobs(self.root, self._selection(keys, where, overrides, configs, changed))
        if plan.blocked:
            raise Blocked(plan.findings)
        return plan.jobs

    def changes(self, base: str, *keys: str) -> list[JobChange]:
        """Says which jobs are added, kept, invalidated or removed since the commit `base`, and why."""
        comparison = make_plan(self.root, Selection(keys), base).comparison
        assert comparison
        return comparison.changes

    def submit(
        self,
        *keys: str,
        where: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
        configs: Sequence[str | Path] = (),
        changed: bool = False,
        name: str | None = None,
        yes: bool = False,
        continue_: bool = False,
        from_start: bool = False,
        keep_finished: bool = False,
        rerun_outdated: bool = False,
        rerun_failed: bool = False,
        cancel_superseded: bool = False,
        update_revisions: bool = False,
        skip_gate: bool = False,
        offline: bool = False,
    ) -> Sweep:
        """Checks the selected jobs, and queues those that have no result and are not queued already."""
        options = Options(
            name=name,
            yes=yes,
            continue_=continue_,
            from_start=from_start,
            keep_finished=keep_finished,
            rerun_outdated=rerun_outdated,
            rerun_failed=rerun_failed,
            cancel_superseded=cancel_superseded,
            update_revisions=update_revisions,
            skip_gate=skip_gate,
            offline=offline,
        )
        selection = self._selection(keys, where, overrides, configs, changed)
        if not (draft := draft_submission(self.root, selection, options, Dialogue())):
            raise UserError("No jobs are selected.")
        return _queue(draft)

    def results(self, *targets: str) -> list[Result]:
        """Reads the jobs that `rollcall status` would show for these targets. No target means your last sweep."""
        try:
            ledger, jobs = find_jobs(self.root, targets, _log.warning, only_reads=True)
        except NoneSelected:
            return []
        return results_of(ledger, job_states(ledger, jobs))

    def wait(self, *targets: str, timeout: float | None = None) -> list[Result]:
        """Waits until the jobs have ended, and returns their results. After a timeout or Ctrl-C, they go on."""
        ledger, jobs = find_jobs(self.root, targets, _log.warning)
        started = time.monotonic()
        for states in poll(ledger, jobs, _log.warning):
            if timeout is not None and time.monotonic() - started >= timeout and any(each.active for each in states):
                raise TimeoutError(f"Jobs are still pending or running after {timeout:g} s. They go on.")
        return results_of(ledger, states)

    def cancel(self, *targets: str, now: bool = False) -> list[Result]:
        """Stops the jobs that are pending or running, and returns those. Unless `now`, they save first."""
        ledger, jobs = find_jobs(self.root, targets, _log.warning)
        dropped = singled_out(ledger, targets, jobs)
        stopped = [state.job for state in cancel(ledger, jobs, now=now, warn=_log.warning, dropped=dropped)]
        return results_of(ledger, job_states(ledger, stopped))

    def retry(self, *targets: str, yes: bool = False) -> Sweep:
        """Queues failed, lost and cancelled jobs again, as they were submitted."""
        ledger, jobs = find_jobs(self.root, targets, _log.warning, to_queue=True)
        return _queue(draft_retry(self.root, ledger, jobs, Options(yes=yes), Dialogue(), targets))

    def sweeps(self, last: int | None = None) -> list[PastSweep]:
        """Lists all sweeps, or the `last` ones, oldest first."""
        return list_sweeps(self.root, last)

    def samples(
        self,
        *job: str | Path,
        step: int | str = "last",
        eval: bool = False,
        min_reward: float | None = None,
        max_reward: float | None = None,
        failed: bool = False,
        truncated: bool = False,
        contains: str | None = None,
    ) -> list[dict[str, Any]]:
        """Reads the samples of one job, which may be running. Their `step` counts from 1."""
        wanted = Wanted(step, eval, min_reward, max_reward, failed, truncated, contains)
        steps = read_samples(*find_job(self.root, [*map(str, job)], _log.warning), wanted, _log.warning)
        return [sample for each in steps for sample in each.samples]

    def usage(self, *targets: str) -> Usage:
        """Measures the GPU-hours and disk that the jobs have really used. No target means all jobs."""
        return measure_usage(self.root, targets, _log.warning)

    def export(
        self,
        *job: str | Path,
        step: int | str = "last",
        output: str | Path | None = None,
        model: str | Path | None = None,
    ) -> Export:
        """Writes one job's model at a step that it keeps: a number, "best" or "last"."""
        target, source = (None if each is None else Path(each) for each in (output, model))
        return export_job(
            self.root, *find_job(self.root, [*map(str, job)], _log.warning), step, target, source, Dialogue()
        )

    def clean(self, *targets: str, yes: bool = False, finished: bool = False, stopped: bool = False) -> Cleaning:
        """Says which checkpoints can go. Only with `yes` does it remove them. No target means all jobs."""
        shown = plan_cleaning(self.root, targets, finished, stopped, _log.warning)
        return clean(self.root, shown, targets, finished, stopped, _log.warning) if yes else shown

    def _selection(
        self,
        keys: Sequence[str],
        where: Mapping[str, Any] | None,
        overrides: Mapping[str, Any] | None,
        configs: Sequence[str | Path],
        changed: bool,
    ) -> Selection:
        names = [configs] if isinstance(configs, str | Path) else configs
        filters = [(name, shown(list(v) if isinstance(v, tuple | range) else v)) for name, v in (where or {}).items()]
        settings = [(name, _as_typed(value)) for name, value in (overrides or {}).items()]
        return Selection(keys, [project_path(self.root, name) for name in names], changed, filters, settings)


def _as_typed(value: Any) -> str:
    """Writes a value as it would follow `--set name=`. JSON's quotes keep a comma inside its string."""
    if isinstance(value, list | tuple | range | dict):
        return json.dumps(value if isinstance(value, dict) else list(value), ensure_ascii=False, default=str)
    return shown(value)


def _queue(draft: Draft) -> Sweep:
    outcome = draft.queue()
    queued = [spec.id for batch, _ in outcome.queued for spec in batch.specs]
    if problems := [*draft.left_out, *blockage_texts(outcome), *refusal_texts(outcome)]:
        rest = [f"The other jobs were queued, as {outcome.sweep}."] if queued else []
        raise UserError("\n".join([*problems, *rest]))
    jobs = [job.id for job in draft.submission.jobs]
    return Sweep(outcome.sweep, jobs, queued, draft.dialogue.findings, draft.dialogue.notes)
