"""Adds and resolves the argument that `status`, `logs`, `cancel` and `retry` share."""

from __future__ import annotations

import argparse
import sys

from rollcall.api.following import find_jobs
from rollcall.cluster.state.ledger import JobInfo, Ledger


def add_targets(parser: argparse.ArgumentParser) -> None:
    summary = "a sweep (sweep-3), a job id or its beginning, or a glob on entry keys (default: your last sweep)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=summary)


def targeted(args: argparse.Namespace, to_queue: bool = False) -> tuple[Ledger, list[JobInfo]]:
    return find_jobs(args.root, args.targets, lambda text: warn(f"rollcall: {text}"), to_queue)


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
