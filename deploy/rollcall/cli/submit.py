"""Check the project, then queue the selected jobs that have no result and are not queued already."""

from __future__ import annotations

import argparse
import os
import pwd
import sys
from pathlib import Path

from rollcall.checks.submission import Submission as Checked
from rollcall.checks.submission import prepare_submission
from rollcall.cli import queueing
from rollcall.cli.findings import print_findings
from rollcall.cli.repeats import Repeats, add_repeat_options
from rollcall.cli.selection import add_selection_options, selection_from
from rollcall.cluster.host.site import Site
from rollcall.cluster.images.container import cache_folder, passed_variables
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit.batching import batches_of, job_infos, refusals
from rollcall.cluster.submit.executors import sbatch_script
from rollcall.cluster.submit.gating import Gates
from rollcall.cluster.submit.retrying import RETRIED
from rollcall.cluster.submit.submission import WITHOUT_RESULT, Submission, new_folder
from rollcall.spec import UserError
from rollcall.sweep.changes import Comparer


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
    parser.add_argument("--offline", action="store_true", help="contact no registry or Hub; a dry run, no Slurm either")
    add_repeat_options(parser)
    parser.add_argument("--skip-gate", action="store_true", help="do not wait for `after`; this is put on record")
    queueing.add_yes_option(parser)


def run(args: argparse.Namespace) -> int:
    selection = selection_from(args)
    checked = prepare_submission(
        args.root, selection, offline=args.offline, dry_run=args.dry_run, update_revisions=args.update_revisions
    )
    print_findings(checked.findings)
    for name in checked.context.resolved.moved:
        print(
            f"{name} stays at the revision first used. --update-revisions takes the Hub's newer one.", file=sys.stderr
        )
    if checked.blocked:
        return 1
    if not checked.jobs:
        print("No jobs are selected.")
        return 0

    store = Store.of_project(args.root)
    site = Site(ask=not (args.dry_run and (args.offline or not Site.is_here())))
    skipped_by = _user() if args.skip_gate else None
    gates = Gates(checked.project, selection, checked.context.resolved, checked.jobs, skipped_by)
    batches, snapshot = batches_of(store, args.root, checked.jobs, site, gates)
    ledger = Ledger(store, read=site.is_asked or all(batch.runner.executor == "local" for batch in batches))
    wanted = RETRIED if args.rerun_failed else WITHOUT_RESULT
    submission = Submission(ledger, job_infos(store, args.root, checked.jobs), batches, wanted, site)
    repeats = Repeats(args, ledger, submission, checked.jobs, gates, Comparer(checked.project, args.update_revisions))
    if args.keep_finished or args.rerun_outdated:  # work that is kept need not pass today's checks
        repeats.settle()
        _refuse_doomed(checked, submission)
    else:  # nobody is asked about a job that cannot run
        _refuse_doomed(checked, submission)
        repeats.settle()
    if args.dry_run:
        _print_scripts(ledger, submission)
        return 0
    queueing.agree(submission, args.yes)
    snapshot.take()
    checked.record()
    repeats.cancel_superseded()
    return queueing.queue(ledger, submission, wait=args.wait, with_steps=args.with_steps, gates=gates.of_selected)


def _refuse_doomed(checked: Checked, submission: Submission) -> None:
    """Only the jobs to be queued are judged, since it reads all of their data."""
    context, missing = checked.context, {spec.id for batch in submission.batches for spec in batch.specs}
    jobs = [job for job in checked.jobs if job.id in missing]
    offline = not context.may_ask_hub or context.resolved.hub_is_silent  # its libraries would try again for minutes
    if jobs and (problems := refusals(jobs, context.dry_run, offline)):
        raise UserError("\nrollcall: ".join([*problems, "Nothing was queued."]))


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"user {os.getuid()}"


def _print_scripts(ledger: Ledger, submission: Submission) -> None:
    print(queueing.plan_text(submission), "This is a dry run: nothing is queued.", file=sys.stderr)
    for batch in submission.batches:
        if batch.runner.executor == "slurm":
            print(sbatch_script(new_folder(ledger), batch))
        print(f"# {queueing.batch_text(batch)}")
        for reference in batch.images.values():
            print(f"# image: docker://{reference}, by the launcher {batch.runner.launcher}")
        if batch.images:
            runner = batch.runner
            print(f"# image cache: {cache_folder(ledger.store, Path(batch.project), runner)}")
            print(f"# import partition: {runner.import_partition or 'none; the first job imports'}")
            print(f"# further mounts: {' '.join(runner.mounts) or 'none'}")
            print(f"# variables passed in: {' '.join(passed_variables(runner)) or 'none'}")
        print()
