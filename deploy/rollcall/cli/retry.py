"""Queue failed, lost and cancelled jobs again, exactly as they were submitted. They resume from their checkpoints."""

from __future__ import annotations

import argparse
import sys

from rollcall.cli import queueing
from rollcall.cli.targets import add_targets, targeted
from rollcall.cluster.submit.retrying import retry


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("--wait", action="store_true", help="wait for the jobs, and exit 1 unless all succeed")
    queueing.add_yes_option(parser)


def run(args: argparse.Namespace) -> int:
    ledger, jobs = targeted(args)
    submission, problems = retry(ledger, jobs, args.root)
    for problem in problems:
        print(f"rollcall: cannot retry {problem}", file=sys.stderr)
    queueing.agree(submission, args.yes)
    return max(queueing.queue(ledger, submission, wait=args.wait, with_steps=False), int(bool(problems)))
