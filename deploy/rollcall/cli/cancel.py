"""Stop pending and running jobs. A job that is training saves first, and `retry` resumes from there."""

from __future__ import annotations

import argparse
import shlex

from rollcall.api.dropping import UNDER_WAY, singled_out
from rollcall.cli.targets import add_targets, targeted, warn
from rollcall.cluster.submit.cancelling import NotStopped, cancel
from rollcall.wording import plural


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("--now", action="store_true", help="stop at once, without saving, and do not wait")


def run(args: argparse.Namespace) -> int:
    problems = []
    ledger, jobs = targeted(args)
    dropped = singled_out(ledger, args.targets, jobs)
    try:
        states = cancel(ledger, jobs, args.now, _tell_of_saving, lambda text: warn(f"rollcall: {text}"), dropped)
    except NotStopped as error:
        states, problems = error.stopped, str(error).splitlines()
    finished = sum(state.state == "succeeded" for state in states)
    ending = 0 if args.now else sum(state.active for state in states)
    if not (states or problems):
        print("Nothing to cancel: all of these jobs have ended.")
    if finished:
        print(f"{plural(finished, 'job')} finished meanwhile.")
    if len(states) > finished:
        print(f"Cancelled {plural(len(states) - finished, 'job')}{f'; {ending:,} still ending' if ending else ''}.")
        names = dict.fromkeys("cancelled" if each in UNDER_WAY else each for each in args.targets)
        print(f"`{shlex.join(['rollcall', 'retry', *names])}` resumes from the last checkpoint.")
        if dropped and any(dropped < set(sweep) for sweep in ledger.sweeps.values()):
            print("A plain `submit` or `retry` of the whole sweep does not.")
    for problem in problems:
        warn(f"rollcall: {problem}")
    return 1 if problems else 0


def _tell_of_saving(count: int) -> None:
    print(
        f"Waiting for {plural(count, 'job')} to save. Ctrl-C ends only the wait; `cancel --now` ends the jobs.",
        flush=True,
    )
