"""Show the GPU-hours that jobs have really used, over all of their attempts, and their disk."""

from __future__ import annotations

import argparse
import dataclasses
import json

from rollcall.api.usage import measure_usage
from rollcall.cli.columns import aligned
from rollcall.cli.targets import add_targets, complain
from rollcall.evidence.usage_sums import Used, clock_text, size_text
from rollcall.wording import plural

_MOST_ROWS = 20
_FIGURES = ("JOBS", "ATTEMPTS", "RUN TIME", "GPU-HOURS", "DISK")


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser, default="everything in the runs folder")
    summary = f"print only this table, and all of it, not only {_MOST_ROWS} rows"
    parser.add_argument("--by", choices=("sweep", "entry", "user", "job"), help=summary)
    parser.add_argument("--json", action="store_true", help="print all tables as JSON")


def run(args: argparse.Namespace) -> int:
    usage = measure_usage(args.root, args.targets, complain)
    if args.json:
        print(json.dumps(dataclasses.asdict(usage)))
        return 0
    tables = {"sweep": usage.sweeps, "entry": usage.entries, "user": usage.users, "job": usage.jobs}
    for kind in [args.by] if args.by else ["sweep", "entry", "user"]:
        if not (rows := tables[kind]):
            continue
        shown = rows if args.by else rows[-_MOST_ROWS:] if kind == "sweep" else rows[:_MOST_ROWS]
        print(aligned((kind.upper(), "NAME" if kind == "sweep" else "ENTRY", *_FIGURES), map(_cells, shown), _FIGURES))
        if len(shown) < len(rows):
            print(f"... and {len(rows) - len(shown):,} more; `rollcall usage --by {kind}` lists them")
        if kind == "sweep" and sum(row.jobs for row in rows) > usage.total.jobs:
            print("A job that is in several sweeps counts in each, and once in the total.")
        print()
    total = usage.total
    print(f"{plural(total.jobs, 'job')}: {total.text} of disk." if total.jobs else "No job has run.")
    if others := [f"{name} {size_text(size)}" for name, size in usage.other_bytes.items()]:
        print(f"Also in the runs folder: {', '.join(others)}.")
    return 0


def _cells(row: Used) -> tuple[str, ...]:
    counts = (f"{row.jobs:,}", f"{row.attempts:,}")
    return row.name, row.label, *counts, clock_text(row.hours), f"{row.gpu_hours:,.2f}", size_text(row.disk_bytes)
