"""Prints what `submit`, `run` and `retry` have queued, follows the jobs, and sums them up."""

from __future__ import annotations

import signal
import sys

from rollcall.api.submitting import Draft, batch_text, blockage_texts, refusal_texts
from rollcall.cli import job_text
from rollcall.cli.gate_text import gate_text
from rollcall.cli.symptom_text import Symptoms
from rollcall.cli.watching import MOST_FOLLOWED, Progress
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.states import JobState
from rollcall.cluster.submit.cancelling import cancel
from rollcall.cluster.submit.judging import judge
from rollcall.wording import inert, plural


def queue(draft: Draft, wait: bool, with_steps: bool) -> int:
    """Queues the draft's jobs, and returns the exit status. After a wait, it also reflects the draft's gates."""
    submission, ledger = draft.submission, draft.submission.ledger
    progress = Progress(ledger, submission.jobs, with_steps)
    outcome = draft.queue()
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for batch, slurm_id in outcome.queued:
            print(f"Queued {batch_text(batch)}{f' as {slurm_id}' if slurm_id else ''}.", flush=True)
        if outcome.held:
            print(f"The submit limit holds back {plural(outcome.held, 'job')}. A small Slurm job queues them in turn.")
        if outcome.waiting:
            print(f"A small Slurm job queues {plural(outcome.waiting, 'job')} once those before have ended or paused.")
        for text in refusal_texts(outcome) + ([] if wait else blockage_texts(outcome)):
            print(inert(f"rollcall: {text}"), file=sys.stderr)
        if not wait:
            print(f"Follow with: rollcall status {outcome.sweep}")
            return 1 if refusal_texts(outcome) or outcome.blocked else 0
        status = _sum_up(ledger, with_outdated(ledger, progress.follow()))
        return max([status, *(_judge(ledger, gate) for gate in draft.gates)])
    except KeyboardInterrupt:
        if wait:
            _on_interrupt(ledger, submission.jobs, [batch for batch, _ in outcome.queued], outcome.sweep)
        raise
    finally:
        signal.signal(signal.SIGTERM, usual)


def _on_interrupt(ledger: Ledger, jobs: list[JobInfo], queued: list[Batch], sweep: str) -> None:
    """Cancels this command's local jobs on Ctrl-C. Slurm's jobs go on, and keep their places in the queue."""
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
    print(inert(f"The gate of {gate.name} says {verdict['verdict']}: {verdict['reason']}"), flush=True)
    return 0 if verdict["verdict"] == "pass" else 1


def _sum_up(ledger: Ledger, states: list[JobState]) -> int:
    succeeded = [state for state in states if state.state == "succeeded"]
    for state in succeeded if len(states) <= MOST_FOLLOWED else ():
        print(f"\n{job_text.result_text(ledger.store, state)}")
    if len(states) > 1 or states[0].state not in ("succeeded", "failed"):
        print(f"\n{job_text.tally(states)}")
    sys.stdout.flush()
    explainers = (job_text.outdated_text, Symptoms(ledger.store).text, job_text.failures_text)
    for causes in filter(None, (explain(states) for explain in explainers)):
        print(f"\n{causes}", file=sys.stderr)
    return 0 if all(state.state in ("succeeded", "outranked") for state in states) else 1
