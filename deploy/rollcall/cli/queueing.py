"""What `submit`, `run` and `retry` share: say what it costs, ask, queue, wait and sum up."""

from __future__ import annotations

import argparse
import signal
import sys
from collections import Counter
from collections.abc import Sequence

from rollcall.cli import job_text
from rollcall.cli.gate_text import gate_text
from rollcall.cli.watching import MOST_FOLLOWED, Progress
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.states import JobState
from rollcall.cluster.submit.cancelling import cancel
from rollcall.cluster.submit.gating import judge
from rollcall.cluster.submit.submission import Submission
from rollcall.spec import UserError
from rollcall.wording import plural


def add_yes_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="answer yes to every question")


def ask(question: str, without_terminal: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError(f"{question} There is no terminal to ask on, so nothing was done. {without_terminal}")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def agree(submission: Submission, yes: bool) -> None:
    print(plan_text(submission), flush=True)
    hours: Counter[tuple[str, float]] = Counter()
    for batch in submission.batches:
        if batch.runner.gpu_hour_budget is not None:
            hours[batch.runner.name, batch.runner.gpu_hour_budget] += batch.gpu_hours  # type: ignore[assignment]
    for (runner, budget), total in hours.items():
        question = f"{total:,.1f} GPU-hours are above runner {runner}'s gpu-hour-budget of {budget:g}. Queue them?"
        if total > budget and not yes and not ask(question, "Pass --yes, or select fewer jobs."):
            raise UserError("Nothing was queued.")


def plan_text(submission: Submission) -> str:
    batches, left = submission.batches, submission.left_alone
    count, hours = sum(len(batch.specs) for batch in batches), sum(batch.gpu_hours for batch in batches)
    cost = f", {hours:,.1f} GPU-hours at the time limit" if hours else ""
    text = f"{plural(count, 'job')} to queue{cost}." if count else "Nothing to queue."
    if left:
        text += f" Left as they are: {job_text.counts_text(left)}."
    return text + (" `rollcall retry` queues failed jobs again." if left["failed"] else "")


def batch_text(batch: Batch) -> str:
    size = f" of {plural(batch.gpus, 'GPU')}" if batch.gpus else ""
    if batch.specs[0].nodes > 1:
        size += f" on {batch.specs[0].nodes} nodes"
    if batch.after:
        size += f", {'without the gate of' if batch.after.skipped_by else 'after'} {batch.after.name},"
    where = "on this machine" if batch.runner.executor == "local" else "in Slurm"
    return f"{plural(len(batch.specs), 'job')}{size} for runner {batch.runner.name}, {where}"


def queue(ledger: Ledger, submission: Submission, wait: bool, with_steps: bool, gates: Sequence[Gate] = ()) -> int:
    """`gates` are judged at the end of the wait."""
    progress = Progress(ledger, submission.jobs, with_steps)
    outcome = submission.queue()
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for batch, slurm_id in outcome.queued:
            print(f"Queued {batch_text(batch)}{f' as {slurm_id}' if slurm_id else ''}.", flush=True)
        for batch, reason in outcome.refused:
            print(f"rollcall: not queued: {batch_text(batch)}. {reason}", file=sys.stderr)
        if outcome.refused:
            print("rollcall: submit again to queue only what is missing.", file=sys.stderr)
        if not wait:
            for batch, verdict in outcome.blocked:
                advice = "Mend or complete its jobs, or pass --skip-gate."
                print(f"rollcall: not queued: {batch_text(batch)}. The gate says {verdict}. {advice}", file=sys.stderr)
            print(f"Follow with: rollcall status {outcome.sweep}")
            return 1 if outcome.refused or outcome.blocked else 0
        status = _sum_up(ledger, with_outdated(ledger, progress.follow()))
        return max([status, *(_judge(ledger, gate.with_jobs(submission.replaced)) for gate in gates)])
    except KeyboardInterrupt:
        if wait:
            _let_go(ledger, submission.jobs, [batch for batch, _ in outcome.queued], outcome.sweep)
        raise
    finally:
        signal.signal(signal.SIGTERM, usual)


def _let_go(ledger: Ledger, jobs: list[JobInfo], queued: list[Batch], sweep: str) -> None:
    """Ctrl-C stops what this command started here. A place in Slurm's queue is too dear to lose to a key press."""
    local = {spec.id for batch in queued if batch.runner.executor == "local" for spec in batch.specs}
    own = [job for job in jobs if job.id in local]
    try:
        stopped = cancel(ledger, own, on_saving=lambda _: print("\nSaving. Ctrl-C again stops now.", file=sys.stderr))
    except KeyboardInterrupt:
        stopped = cancel(ledger, own, now=True)
    if stopped:
        print(f"\nCancelled {plural(len(stopped), 'local job')}.", file=sys.stderr)
    if len(local) < len(jobs):
        print(f"\nJobs still queued go on: rollcall status {sweep}, or rollcall cancel {sweep}", file=sys.stderr)


def _judge(ledger: Ledger, gate: Gate) -> int:
    print()
    verdict = judge(ledger.store, gate, show=lambda report: print(gate_text(report).rpartition("\n")[0]))
    print(f"The gate of {gate.name} says {verdict['verdict']}: {verdict['reason']}", flush=True)
    return 0 if verdict["verdict"] == "pass" or gate.skipped_by else 1


def _sum_up(ledger: Ledger, states: list[JobState]) -> int:
    succeeded = [state for state in states if state.state == "succeeded"]
    for state in succeeded if len(states) <= MOST_FOLLOWED else ():
        print(f"\n{job_text.result_text(ledger.store, state)}")
    if len(states) > 1 or states[0].state not in ("succeeded", "failed"):
        print(f"\n{job_text.tally(states)}")
    sys.stdout.flush()
    for causes in filter(None, (job_text.outdated_text(states), job_text.failures_text(states))):
        print(f"\n{causes}", file=sys.stderr)
    return 0 if len(succeeded) == len(states) else 1
