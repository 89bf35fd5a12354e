"""Print the logs of jobs. With several jobs, each line starts with its job's id."""

from __future__ import annotations

import argparse
import sys

from rollcall.api.logs import read_logs
from rollcall.cli.targets import add_targets, targeted, warn
from rollcall.spec import UserError
from rollcall.wording import inert


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the jobs have ended")
    parser.add_argument("-n", "--tail", type=int, metavar="N", help="begin with the last N lines of each log")
    parser.add_argument(
        "--node", type=int, default=0, metavar="N", help="of a job on several nodes, which count from 0"
    )


def run(args: argparse.Namespace) -> int:
    if (args.tail or 0) < 0:
        raise UserError(f"--tail {args.tail}: give a number of lines, from 0.")
    ledger, jobs = targeted(args)
    silent = 0
    for job_id, lines in read_logs(ledger, jobs, args.node, args.follow, warn, args.tail):
        prefix = f"{job_id}  " if len(jobs) > 1 else ""
        if lines is None:
            silent += 1
        else:
            print(prefix + inert(lines.removesuffix("\r")).replace("\n", f"\n{prefix}"), flush=True)
    if silent:
        why = f"have no node {args.node}, " * bool(args.node) + "have not started, or are private"
        print(f"No log for {silent} of {len(jobs)}: they {why}. See `rollcall status`.", file=sys.stderr)
    return 0
