"""List the jobs that the selected entries give, with their GPUs, GPU-hours and memory. Needs no network or cluster."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

from rollcall.checks.submission import plan_jobs
from rollcall.cli.findings import print_findings
from rollcall.cli.selection import add_selection_options, selection_from
from rollcall.cluster.submit.exclusion import why_exclusive
from rollcall.fit.memory import GIB
from rollcall.sweep.job import Job
from rollcall.wording import plural, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection_options(parser)
    parser.add_argument("--json", action="store_true", help="print the jobs as JSON")


def run(args: argparse.Namespace) -> int:
    plan = plan_jobs(args.root, selection_from(args))
    print_findings(plan.findings)
    if plan.blocked:
        return 1
    if args.json:
        print("[" + ",\n ".join(json.dumps(_record(job)) for job in plan.jobs) + "]")
    elif plan.jobs:
        print("\n".join(_table(plan.jobs)))
    elif args.changed and plan.context.base:
        print(f"No jobs: no changelog entry since {plan.context.base.name} names a selected entry.")
    else:
        print("No jobs: the master files have no entry.")
    return 0


def _record(job: Job) -> dict[str, object]:
    record = {name: getattr(job.spec, name) for name in ("id", "key", "scenario", "gpus", "nodes", "settings")}
    if reason := _why_exclusive(job):
        record["exclusive"] = reason
    if job.fit:
        phases = {name: round(sum(terms.values()) / GIB, 1) for name, terms in job.fit.memory.phases().items()}
        host = round(job.fit.host_bytes / GIB, 1)
        record["memory"] = {"gpu_gib": phases, "host_gib": host, "fits": job.fit.shortfall() is None}
    return record


def _why_exclusive(job: Job) -> str | None:
    return why_exclusive(job.spec, job.runner) if job.runner else None


def _memory(job: Job) -> str:
    if not job.fit:
        return f"{'-':>7}  {'-':>8}  "
    return f"{job.fit.gpu_bytes / GIB:>7.1f}{'!' if job.fit.shortfall() else ' '} {job.fit.host_bytes / GIB:>8.0f}  "


def _table(jobs: list[Job]) -> Iterator[str]:
    width, estimated = max(len(job.id) for job in jobs), any(job.fit for job in jobs)
    yield f"  {'ID':<{width}}  GPUS  NODES   LIMIT  GPU-HOURS  {'GPU-GIB  HOST-GIB  ' * estimated}SETTINGS"
    origin = None
    for job in jobs:
        if origin != (origin := (job.spec.key, job.spec.origin)):
            yield printable(_heading(job))
        limit = "{}:{:02}".format(*divmod(job.time_limit_minutes, 60)) + "h"
        sizes = f"{job.spec.gpus:>4}  {job.spec.nodes:>5}  {limit:>6}  {job.gpu_hours:>9,.1f}"
        label = f"{printable(job.label)} {'(exclusive)' * bool(_why_exclusive(job))}".strip()
        yield f"  {job.id:<{width}}  {sizes}  {_memory(job) * estimated}{label}".rstrip()
    entries = plural(len({job.spec.key for job in jobs}), "entry", "entries")
    hours = sum(job.gpu_hours for job in jobs)
    yield f"\n{plural(len(jobs), 'job')} of {entries}: at most {hours:,.1f} GPU-hours, at their time limits."
    if any(job.fit and job.fit.shortfall() for job in jobs):
        yield "A job marked ! cannot fit. `rollcall check` gives the sum, and settings that would."
    for reason in dict.fromkeys(filter(None, map(_why_exclusive, jobs))):
        yield f"Slurm keeps other users off the nodes of a job marked exclusive: {reason}."
    if any(job.provisional for job in jobs):
        yield "A provisional id lacks a digest, a revision or a large model's hash. `submit` resolves them."


def _heading(job: Job) -> str:
    spec, isl = job.spec, job.spec.setting("isl")
    lengths = f"{isl}/{spec.setting('osl')}" if isl and "isl" not in job.siblings.varying else ""
    words = [spec.scenario, spec.name, lengths, f"after {job.after}" if job.after else "", f"on {spec.runner}"]
    return f"{spec.key}: {' '.join(filter(None, words))}"
