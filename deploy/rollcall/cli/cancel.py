"""Stop pending and running jobs. A job that is training saves first, and `retry` resumes from there."""

from __future__ import annotations

import argparse

from rollcall.cli.targets import add_targets, targeted
from rollcall.cluster.submit.cancelling import cancel
from rollcall.wording import plural


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("--now", action="store_true", help="stop at once, without saving, and do not wait")


def run(args: argparse.Namespace) -> int:
    states = cancel(*targeted(args), now=args.now, on_saving=_tell_of_saving)
    finished = sum(state.state == "succeeded" for state in states)
    ending = 0 if args.now else sum(state.active for state in states)
    if not states:
        print("Nothing to cancel: all of these jobs have ended.")
    if finished:
        print(f"{plural(finished, 'job')} finished meanwhile.")
    if len(states) > finished:
        print(f"Cancelled {plural(len(states) - finished, 'job')}{f'; {ending:,} still ending' if ending else ''}.")
        print("`rollcall retry` resumes from the last checkpoint.")
    return 0


def _tell_of_saving(count: int) -> None:
    print(
        f"Waiting for {plural(count, 'job')} to save. Ctrl-C ends only the wait; `cancel --now` ends the jobs.",
        flush=True,
    )
