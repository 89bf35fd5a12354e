"""Queue failed, lost and cancelled jobs again, exactly as they were submitted. They resume from their checkpoints."""

from __future__ import annotations

import argparse
import sys

from rollcall.api.options import Options
from rollcall.api.submitting import draft_retry
from rollcall.cli import queueing
from rollcall.cli.selection import add_yes_option
from rollcall.cli.targets import add_targets, targeted
from rollcall.cli.terminal import Terminal


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("--wait", action="store_true", help="wait for the jobs, and exit 1 unless all succeed")
    add_yes_option(parser)


def run(args: argparse.Namespace) -> int:
    ledger, jobs = targeted(args, to_queue=True)
    draft = draft_retry(args.root, ledger, jobs, Options(yes=args.yes), Terminal(), args.targets)
    for problem in draft.left_out:
        print(f"rollcall: {problem}", file=sys.stderr)
    return max(queueing.queue(draft, wait=args.wait, with_steps=False), int(bool(draft.left_out)))
