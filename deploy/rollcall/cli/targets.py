"""Adds and resolves the argument that `status`, `logs`, `cancel` and `retry` share."""

from __future__ import annotations

import argparse
import sys

from rollcall.api.following import find_jobs
from rollcall.cluster.state.ledger import JobInfo, Ledger

_ONLY_READ = ("status", "logs")  # these commands need no more of the ledger than their own jobs' part


def add_targets(parser: argparse.ArgumentParser, default: str = "your last sweep") -> None:
    summary = f"a sweep (sweep-3, or its name), a job id or its beginning, or a glob on entry keys (default: {default})"
    summary += "; states (failed, sick, winner) and settings (lr=0.1) narrow these"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=summary)


def add_job(parser: argparse.ArgumentParser) -> None:
    summary = (
        "a job id or its beginning, a run folder, or a sweep (default: your last) and `winner` or settings (lr=0.1)"
    )
    parser.add_argument("targets", nargs="*", metavar="JOB", help=summary)


def targeted(args: argparse.Namespace, to_queue: bool = False) -> tuple[Ledger, list[JobInfo]]:
    return find_jobs(args.root, args.targets, complain, to_queue, only_reads=args.command in _ONLY_READ)


def complain(text: str) -> None:
    warn(f"rollcall: {text}")


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
