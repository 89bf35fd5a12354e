"""Stop pending and running jobs. Their checkpoints stay, and `retry` resumes from them."""

from __future__ import annotations

import argparse

from rollcall.cli.targets import add_targets, targeted
from rollcall.cluster.control import cancel
from rollcall.wording import plural


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)


def run(args: argparse.Namespace) -> int:
    states = cancel(*targeted(args))
    ending = sum(state.active for state in states)
    if states:
        print(f"Cancelled {plural(len(states), 'job')}{f'; {ending:,} still ending' if ending else ''}.")
        print("`rollcall retry` resumes from the last checkpoint.")
    else:
        print("Nothing to cancel: none of these jobs is pending or running.")
    return 0
