"""List the sweeps, oldest first, with their names and the states of their jobs."""

from __future__ import annotations

import argparse
import json

from rollcall.api.sweeps import PastSweep, list_sweeps
from rollcall.cli.columns import aligned
from rollcall.cluster.state.states import counts_text

_MOST_ROWS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help=f"list every sweep, not only the last {_MOST_ROWS}")
    parser.add_argument("--json", action="store_true", help="print every sweep as JSON")


def run(args: argparse.Namespace) -> int:
    is_whole = args.all or args.json
    sweeps = list_sweeps(args.root, None if is_whole else _MOST_ROWS + 1)
    if args.json:
        print(json.dumps([vars(each) for each in sweeps], default=lambda time: time.isoformat()))
    elif sweeps:
        shown = sweeps if is_whole else sweeps[-_MOST_ROWS:]
        print(aligned(("SWEEP", "NAME", "SUBMITTED", "USER", "ENTRIES", "JOBS"), map(_cells, shown)))
        if len(shown) < len(sweeps):
            print("`rollcall sweeps --all` lists the earlier ones too.")
    else:
        print("Nothing has been submitted. Start with `rollcall submit`.")
    return 0


def _cells(sweep: PastSweep) -> tuple[str, ...]:
    return (
        sweep.id,
        " ".join([*sweep.names, *["(a retry)"] * sweep.is_retry]),
        f"{sweep.submitted:%Y-%m-%d %H:%M}" if sweep.submitted else "",
        sweep.user or "",
        sweep.keys[0] + (f" and {len(sweep.keys) - 1:,} more" if sweep.keys[1:] else ""),
        counts_text(sweep.states),
    )
