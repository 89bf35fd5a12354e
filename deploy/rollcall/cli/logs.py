"""Print the logs of jobs. With several jobs, each line starts with its job's id."""

from __future__ import annotations

import argparse
import sys

from rollcall.api.following import read_logs
from rollcall.cli.targets import add_targets, targeted, warn


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the jobs have ended")
    parser.add_argument(
        "--node", type=int, default=0, metavar="N", help="of a job on several nodes, which count from 0"
    )


def run(args: argparse.Namespace) -> int:
    ledger, jobs = targeted(args)
    silent = 0
    for job_id, lines in read_logs(ledger, jobs, args.node, args.follow, warn):
        prefix = f"{job_id}  " if len(jobs) > 1 else ""
        if lines:
            print("\n".join(prefix + line for line in lines), flush=True)
        silent += not lines
    if silent:
        why = f"they have no node {args.node}, or" if args.node else "`rollcall status` says why they"
        print(f"No log for {silent} of {len(jobs)}: {why} have not started.", file=sys.stderr)
    return 0
