"""Check the project, then queue the selected jobs that have no result and are not queued already."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path

from rollcall.api.dialogue import Blocked
from rollcall.api.options import Options
from rollcall.api.submitting import Draft, batch_text, draft_submission
from rollcall.cli import queueing
from rollcall.cli.selection import add_selection_options, add_yes_option, selection_from
from rollcall.cli.terminal import Terminal
from rollcall.cluster.images.container import cache_folder
from rollcall.cluster.images.environment import variables_of
from rollcall.cluster.images.passing import passed_variables
from rollcall.cluster.submit.executors import sbatch_script
from rollcall.cluster.submit.submission import new_folder
from rollcall.cluster.submit.titles import titled


def configure(parser: argparse.ArgumentParser) -> None:
    add_shared_options(parser)
    parser.add_argument(
        "--wait", action="store_true", help="wait for the jobs, and exit 1 unless all, and their gates, pass"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the sbatch scripts, and queue nothing")
    parser.add_argument("--rerun-failed", action="store_true", help="also queue failed jobs, with today's runner")
    parser.set_defaults(with_steps=False)


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    add_selection_options(parser)
    parser.add_argument("--name", help="a name that selects this sweep in other commands, as in lr-search")
    parser.add_argument("--offline", action="store_true", help="contact no registry or Hub; a dry run, no Slurm either")
    _add_repeat_options(parser)
    parser.add_argument("--skip-gate", action="store_true", help="do not wait for `after`; this is put on record")
    add_yes_option(parser)


def _add_repeat_options(parser: argparse.ArgumentParser) -> None:
    going_on = "go on from earlier jobs' checkpoints, across an edit of the code or a setting"
    parser.add_argument("--continue", dest="continue_", action="store_true", help=going_on)
    for flag, summary in {
        "--from-start": "train from the first step, whatever checkpoints there are",
        "--keep-finished": "repeat no finished, queued or checkpointed work, whatever has changed",
        "--rerun-outdated": "repeat work that a changed input or a corrected fault touched, and keep the rest",
        "--cancel-superseded": "cancel the queued and running jobs that these replace",
        "--update-revisions": "follow the Hub and unlocked image tags, in place of the revisions first used",
    }.items():
        parser.add_argument(flag, action="store_true", help=summary)


def run(args: argparse.Namespace) -> int:
    options = Options(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Options)})
    try:
        draft = draft_submission(args.root, selection_from(args), options, Terminal())
    except Blocked:  # the findings have been printed
        return 1
    if not draft:
        print("No jobs are selected.")
    elif args.dry_run:
        _print_scripts(draft)
    else:
        return queueing.queue(draft, wait=args.wait, with_steps=args.with_steps)
    return 0


def _print_scripts(draft: Draft) -> None:
    ledger = draft.submission.ledger
    print(draft.summary, "This is a dry run: nothing is queued.", file=sys.stderr)
    for batch in titled(ledger, draft.submission.batches):
        if batch.runner.executor == "slurm":
            print(sbatch_script(new_folder(ledger), batch))
        print(f"# {batch_text(batch)}")
        for reference in batch.images.values():
            scheme = "" if reference.startswith("/") else "docker://"
            print(f"# image: {scheme}{reference}, by the launcher {batch.runner.launcher}")
        if batch.runner.setup:
            print(f"# setup: {batch.runner.setup}")
        if names := dict.fromkeys(name for spec in batch.specs for name in variables_of(batch.runner, spec)):
            print(f"# variables set: {' '.join(names)}")
        if batch.images:
            runner = batch.runner
            print(f"# image cache: {cache_folder(ledger.store, Path(batch.project), runner)}")
            print(f"# import partition: {runner.import_partition or 'none; the first job imports'}")
            print(f"# further mounts: {' '.join(runner.mounts) or 'none'}")
            print(f"# variables passed in: {' '.join(passed_variables(runner)) or 'none'}")
        print()
