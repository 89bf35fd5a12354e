"""Print the logs of jobs. With several jobs, each line starts with its job's id."""

from __future__ import annotations

import argparse
import sys

from rollcall.cli.targets import add_targets, targeted
from rollcall.cli.watching import poll
from rollcall.cluster.host.tails import Follower
from rollcall.cluster.state.ledger import Ledger
from rollcall.spec.masking import own_masker


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the jobs have ended")
    parser.add_argument(
        "--node", type=int, default=0, metavar="N", help="of a job on several nodes, which count from 0"
    )


def run(args: argparse.Namespace) -> int:
    ledger, jobs = targeted(args)
    followers = {job.id: Follower(ledger.store.log(job.id, args.node)) for job in jobs}

    def show(job_id: str, lines: list[str]) -> None:
        if lines:
            masker = ledger.claims[job_id][0].folder.masker if job_id in ledger.claims else own_masker()
            prefix = f"{job_id}  " if len(jobs) > 1 else ""
            print(masker.text("\n".join(prefix + line for line in lines)), flush=True)

    for states in poll(ledger, jobs) if args.follow else ():
        for state in states:
            if state.state != "pending" and state.job.id in followers:
                show(state.job.id, followers[state.job.id].new_lines(to_the_end=not state.active))
            if not state.active and ledger.store.log(state.job.id, args.node).exists():
                followers.pop(state.job.id, None)
    silent = 0
    for job_id, follower in followers.items():
        lines = follower.new_lines(to_the_end=True) or ([] if args.node else _executor_lines(ledger, job_id))
        show(job_id, lines)
        silent += not lines
    if silent:
        why = f"they have no node {args.node}, or" if args.node else "`rollcall status` says why they"
        print(f"No log for {silent} of {len(jobs)}: {why} have not started.", file=sys.stderr)
    return 0


def _executor_lines(ledger: Ledger, job_id: str) -> list[str]:
    """For a job that died before its own log began."""
    if job_id not in ledger.claims:
        return []
    claim, index = ledger.claims[job_id]
    return Follower(claim.folder.executor_log(index)).new_lines(to_the_end=True)
