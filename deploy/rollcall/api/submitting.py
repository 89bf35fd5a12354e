"""Submits and retries jobs in two steps: a draft decides what to queue, and `Draft.queue` queues it."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollcall.api.continuing import continued_jobs, take_over_checkpoints, with_named_parents
from rollcall.api.dialogue import Dialogue
from rollcall.api.dropping import dropped_text, keep_dropped_arms, singled_out
from rollcall.api.freed import confirm_restarts
from rollcall.api.halving import draft_halvings
from rollcall.api.options import Options
from rollcall.api.repeats import Repeats
from rollcall.api.sweeps import name_sweep
from rollcall.checks.submission import Submission as Checked
from rollcall.checks.submission import prepare_submission
from rollcall.cluster.feeding import queue_missing
from rollcall.cluster.host.site import Site
from rollcall.cluster.state.access import require_access
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.names import check_name
from rollcall.cluster.state.states import counts_text
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit.batching import batches_of, job_infos
from rollcall.cluster.submit.disk_room import disk_refusals
from rollcall.cluster.submit.gates import Gates
from rollcall.cluster.submit.handover import Outcome
from rollcall.cluster.submit.preflight import refusals
from rollcall.cluster.submit.retrying import RETRIED, retry
from rollcall.cluster.submit.submission import WITHOUT_RESULT, Submission
from rollcall.config.users import user_name
from rollcall.spec import UserError
from rollcall.sweep.changes import Comparer
from rollcall.sweep.select import Selection
from rollcall.wording import plural


@dataclass(frozen=True)
class Draft:
    """Holds a submission that has passed every check, but is not yet in the ledger or the queue."""

    submission: Submission
    options: Options
    dialogue: Dialogue
    gates: Sequence[Gate] = ()  # the gates of the selected scenarios
    left_out: Sequence[str] = ()  # why some jobs cannot be retried
    commit: Callable[[], None] = lambda: None  # what is done only once the cost is agreed

    @property
    def summary(self) -> str:
        batches, left = self.submission.batches, self.submission.left_alone
        count, hours = sum(len(batch.specs) for batch in batches), sum(batch.gpu_hours for batch in batches)
        cost = f", {hours:,.1f} GPU-hours at the time limit" if hours else ""
        text = f"{plural(count, 'job')} to queue{cost}." if count else "Nothing to queue."
        if left:
            text += f" Left as they are: {counts_text(left)}.{dropped_text(self.submission)}"
        return text + (" `rollcall retry` queues failed jobs again." if left["failed"] else "")

    def queue(self) -> Outcome:
        ledger = self.submission.ledger
        queued = [spec.id for batch in self.submission.batches for spec in batch.specs]
        require_access(ledger, queued)
        self.dialogue.tell(self.summary)
        claims = [ledger.claims[job_id][0] for job_id in queued if job_id in ledger.claims]
        for owner, count in Counter(claim.owner for claim in claims if not claim.is_own).items():
            self.dialogue.tell(f"You take over {plural(count, 'job')} from {owner}, to run and be charged as yours.")
        for runner in dict.fromkeys(batch.runner for batch in self.submission.batches):
            if not runner.setup and (unset := [name for name in runner.env if name not in os.environ]):
                self.dialogue.warn(f"runner {runner.name} passes on {', '.join(unset)}, which this shell has not set.")
        if not self.options.yes:
            if not self.options.from_start:
                confirm_restarts(ledger, [s for batch in self.submission.batches for s in batch.specs], self.dialogue)
            self._confirm_budgets()
        self.commit()
        try:
            outcome = queue_missing(self.submission)
            for text in outcome.warnings:
                self.dialogue.warn(text)
            return outcome
        finally:  # also after Ctrl-C, when some jobs may be queued
            if self.options.name and self.submission.sweep in ledger.sweeps:
                name_sweep(ledger, self.submission.sweep, self.options.name, self.dialogue)

    def _confirm_budgets(self) -> None:
        hours: dict[tuple[str, float], float] = defaultdict(float)
        for batch in self.submission.batches:
            if batch.runner.gpu_hour_budget is not None:
                hours[batch.runner.name, batch.runner.gpu_hour_budget] += batch.gpu_hours
        for (runner, budget), total in hours.items():
            question = f"{total:,.1f} GPU-hours are above runner {runner}'s gpu-hour-budget of {budget:g}. Queue them?"
            if total > budget and not self.dialogue.ask(question, "Pass --yes, or select fewer jobs."):
                raise UserError("Nothing was queued.")


def draft_submission(root: Path, selection: Selection, options: Options, dialogue: Dialogue) -> Draft | None:
    """Checks the selected jobs, and decides which of them must run. Returns None if no job is selected."""
    checked = prepare_submission(
        root, selection, offline=options.offline, dry_run=options.dry_run, update_revisions=options.update_revisions
    )
    if options.name is not None:
        check_name(options.name, [entry.key for entry in checked.project.entries])
    for name in checked.context.resolved.moved:
        dialogue.warn(f"{name} stays at the revision first used. --update-revisions takes the Hub's newer one.")
    dialogue.stop_if_blocked(checked.findings)
    if not (jobs := checked.jobs):
        return None

    store = Store.of_project(root)
    site = Site(ask=not (options.dry_run and (options.offline or not Site.is_here())))
    skipped_by = user_name() if options.skip_gate else None
    ledger = Ledger(store, read=site.is_asked or all(job.runner and job.runner.executor == "local" for job in jobs))
    comparer = Comparer(checked.project, options.update_revisions)
    continued = continued_jobs(ledger, jobs, comparer, options, dialogue)
    gates = Gates(checked.project, selection, checked.context.resolved, jobs, skipped_by, continued)
    jobs, orphans = with_named_parents(ledger, [continued.get(job.id, job) for job in jobs], comparer)
    checked = replace(checked, jobs=jobs)
    batches, snapshot = batches_of(store, checked.context.resolved, jobs, site, gates)
    wanted = RETRIED if options.rerun_failed else WITHOUT_RESULT
    submission = Submission(ledger, job_infos(store, root, jobs), batches, wanted, site)
    keep_dropped_arms(submission, jobs)
    repeats = Repeats(root, submission, jobs, gates, comparer, options, dialogue)
    if options.keep_finished or options.rerun_outdated:  # work that is kept need not pass today's checks
        repeats.settle()
        _refuse_doomed(checked, submission, orphans, dialogue)
    else:  # nobody is asked about a job that cannot run
        _refuse_doomed(checked, submission, orphans, dialogue)
        repeats.settle()
    record_halvings = draft_halvings(submission, gates, jobs, dialogue)

    def commit() -> None:
        snapshot.take()
        take_over_checkpoints(ledger, submission.batches)
        checked.record()
        repeats.cancel_superseded()
        record_halvings()

    own_gates = [gate.with_jobs(submission.replaced) for gate in gates.of_selected]
    return Draft(submission, options, dialogue, own_gates, commit=commit)


def draft_retry(
    root: Path, ledger: Ledger, jobs: list[JobInfo], options: Options, dialogue: Dialogue, targets: Sequence[str]
) -> Draft:
    submission, problems = retry(ledger, jobs, root, asked=singled_out(ledger, targets, jobs))
    return Draft(submission, options, dialogue, left_out=[f"cannot retry {problem}" for problem in problems])


def batch_text(batch: Batch) -> str:
    size = f" of {plural(batch.gpus, 'GPU')}" if batch.gpus else ""
    if batch.specs[0].nodes > 1:
        size += f" on {batch.specs[0].nodes} nodes"
    if batch.after:
        size += f", {'without the gate of' if batch.after.skipped_by else 'after'} {batch.after.name},"
    where = "on this machine" if batch.runner.executor == "local" else "in Slurm"
    return f"{plural(len(batch.specs), 'job')}{size} for runner {batch.runner.name}, {where}"


def refusal_texts(outcome: Outcome) -> list[str]:
    texts = [f"not queued: {batch_text(batch)}. {reason}" for batch, reason in outcome.refused]
    texts += [f"not queued: {problem}" for problem in outcome.left_out]
    if outcome.stranded:
        texts.append(
            f"not queued: {plural(outcome.stranded, 'job')}. Your submit limit has no room for them, nor for the job "
            "that would queue them later. Wait until one of your jobs has ended."
        )
    return [*texts, "submit again to queue only what is missing."] if texts else []


def blockage_texts(outcome: Outcome) -> list[str]:
    def cause(gate: Gate | None, why: str) -> str:
        if gate and gate.gives:
            return f"{gate.name} has no {gate.gives} to begin with ({why}). Submit that too."
        return f"The gate says {why}. Fix or complete its jobs, or pass --skip-gate."

    return [f"not queued: {batch_text(batch)}. {cause(batch.after, why)}" for batch, why in outcome.blocked]


def _refuse_doomed(checked: Checked, submission: Submission, orphans: dict[str, str], dialogue: Dialogue) -> None:
    """Runs the runner's preflight. It reads all of a job's data, so only the jobs to be queued get it.

    `orphans` says, by id, why a job cannot start at its `from`.
    """
    context, missing = checked.context, {spec.id for batch in submission.batches for spec in batch.specs}
    jobs = [job for job in checked.jobs if job.id in missing]
    offline = not context.may_ask_hub or context.resolved.hub_is_silent  # its libraries would try again for minutes
    will_run_here = submission.site.is_asked or not context.dry_run
    problems = list(dict.fromkeys(orphans[job.id] for job in jobs if job.id in orphans))
    if not submission.ledger.store.root.exists() and context.dry_run:  # the parents may be on another machine
        while problems:
            dialogue.warn(problems.pop(0))
    problems += disk_refusals(submission.ledger.store.root, jobs) if will_run_here else []
    if jobs and (problems := problems or refusals(jobs, context.dry_run, offline, dialogue.terminal)):
        raise UserError("\nrollcall: ".join([*problems, "Nothing was queued."]))
