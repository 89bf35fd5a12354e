"""Submit the selected jobs and follow them to the end. Failed ones are run again; finished ones are not."""

from __future__ import annotations

import argparse

from rollcall.cli import submit


def configure(parser: argparse.ArgumentParser) -> None:
    submit.add_shared_options(parser)
    parser.set_defaults(wait=True, with_steps=True, dry_run=False, rerun_failed=True)


def run(args: argparse.Namespace) -> int:
    return submit.run(args)
