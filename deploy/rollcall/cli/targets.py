"""The argument that `status`, `logs`, `cancel` and `retry` share."""

from __future__ import annotations

import argparse
import sys

from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.store import Store


def add_targets(parser: argparse.ArgumentParser) -> None:
    summary = "a sweep (sweep-3), a job id or its beginning, or a glob on entry keys (default: the last sweep)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=summary)


def targeted(args: argparse.Namespace) -> tuple[Ledger, list[JobInfo]]:
    ledger = Ledger(Store.of_project(args.root))
    for number in ledger.damaged:
        notice = "cannot be read, so its jobs are taken from their batches, without labels. Restore it, or remove it."
        print(f"rollcall: {ledger.entry_path(number)} {notice}", file=sys.stderr)
    return ledger, [ledger.jobs[job_id] for job_id in ledger.select(args.targets)]
