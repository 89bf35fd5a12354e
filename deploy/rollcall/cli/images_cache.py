"""`images import`, `list` and `prune`."""

from __future__ import annotations

import argparse
import json
import platform
import sys
import textwrap
from pathlib import Path
from typing import Any

from rollcall.checks.submission import plan_jobs, prepare_submission
from rollcall.cli.findings import print_findings
from rollcall.cli.job_text import failure_body
from rollcall.cli.queueing import add_yes_option, ask
from rollcall.cli.selection import add_selection_options, selection_from
from rollcall.cluster.images import cache
from rollcall.cluster.images.prefetching import prefetch, with_distinct_inputs
from rollcall.cluster.images.preparation import LogWorker, prepare
from rollcall.cluster.state.store import Store
from rollcall.registry.resolved import hf_home
from rollcall.spec import UserError
from rollcall.spec.lookup import data_paths
from rollcall.sweep.job import Job
from rollcall.sweep.select import Selection


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("import", help="import images and build their overlays on this machine, ahead")
    add_selection_options(parser)
    parser.add_argument("--with-inputs", action="store_true", help="also download the models and data into HF_HOME")
    parser.set_defaults(action=_import)

    parser = subparsers.add_parser("list", help="list the imported images and their overlays")
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    parser.set_defaults(action=_list)

    parser = subparsers.add_parser("prune", help="remove what no entry and no queued or running job uses")
    add_yes_option(parser)
    parser.set_defaults(action=_prune)


def _import(args: argparse.Namespace) -> int:
    checked = prepare_submission(args.root, selection_from(args), offline=False)
    print_findings(checked.findings)
    if checked.blocked:
        return 1
    containers = cache.containers_of(args.root, checked.jobs)
    if not containers:
        print("No selected job uses a container.")
    checked.record()
    failed = False
    for container in containers:
        container.cache.mkdir(parents=True, exist_ok=True)
        print(f"{container.reference} for {container.runner.arch}", flush=True)
        log = container.cache / "import.log"
        worker = LogWorker(log, lambda stage, log=log: print(f"  {stage}; see {log}", flush=True))  # type: ignore[misc]
        runs_here = container.runner.arch == platform.machine()
        if problem := prepare(container, worker, with_overlay=runs_here):
            print(failure_body(problem), file=sys.stderr)
            failed = True
        else:
            print(f"  ready: {container.squash_file}")
            if not container.is_ready:
                print("  its overlay needs a machine of its architecture: run this on one, or leave it to a job")
    if args.with_inputs and not failed:
        failed = not _prefetch(args.root, checked.jobs)
    return int(failed)


def _prefetch(project: Path, jobs: list[Job]) -> bool:
    """Whether all went well."""
    log, problems = Store.of_project(project).cache / "import.log", []
    for job in with_distinct_inputs(jobs):
        inputs = " and ".join([job.spec.model, *data_paths(job.spec.settings).values()])
        print(f"{inputs}\n  downloading; see {log}", flush=True)
        if problem := prefetch(project, job, LogWorker(log)):
            print(textwrap.indent(f"{job.spec.origin}: {problem}", "  "), file=sys.stderr)
            problems.append(problem)
    if not problems:
        print(f"Models and data are in {hf_home()}. Submit with that HF_HOME and HF_HUB_OFFLINE=1.")
    return not problems


def _cached(args: argparse.Namespace) -> list[cache.Cached]:
    plan = plan_jobs(args.root, Selection())
    print_findings(plan.findings)
    if plan.blocked:
        raise UserError("The configs must be readable, to tell what is in use.")
    return cache.cached(plan.project, plan.jobs)


def _list(args: argparse.Namespace) -> int:
    items = _cached(args)
    if args.json:
        print(json.dumps([item._asdict() | {"path": str(item.path)} for item in items]))
    else:
        print("\n".join(map(_line, items)) or "No image has been imported.")
    return 0


def _prune(args: argparse.Namespace) -> int:
    items = _cached(args)
    unused = [item for item in items if not item.used]
    print("\n".join(map(_line, unused)) or "Nothing to prune.", flush=True)
    own = Store.of_project(args.root).cache
    shared = any(not item.path.is_relative_to(own) for item in unused)
    question = "Other projects may share this cache-dir, and their jobs cannot be seen from here. Remove these?"
    if shared and not args.yes and not ask(question, "Pass --yes."):
        return 1
    for item in unused:
        cache.prune(item)
    if unused:
        print(f"Freed {sum(item.bytes for item in unused) / 2**30:.1f} GiB.")
    return 0


def _line(item: cache.Cached) -> str:
    use = "used" if item.used else "unused"
    return f"{item.kind:7}  {item.bytes / 2**30:6.1f} GiB  {use:6}  {item.arch:7}  {item.image}"
