"""List the jobs that the selected entries give, with their GPUs, GPU-hours and memory. Needs no network or cluster."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rollcall.api.dialogue import Blocked
from rollcall.api.planning import Plan, make_plan
from rollcall.cli.findings import print_findings
from rollcall.cli.selection import add_selection_options, selection_from
from rollcall.cluster.submit.exclusion import why_exclusive
from rollcall.fit.memory import GIB
from rollcall.spec import UserError
from rollcall.sweep.job import Job
from rollcall.wording import plural, printable

_MOST_REASONS = 5


class _Row(NamedTuple):
    job: Job
    change: str = ""
    causes: tuple[str, ...] = ()


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection_options(parser)
    parser.add_argument("--base", metavar="REF", help="say which jobs are added, kept, invalidated or removed since")
    parser.add_argument("--online", action="store_true", help="fetch models' configs from the Hub, to estimate memory")
    parser.add_argument("--format", choices=["text", "json", "markdown"], default="text", help="default: text")
    parser.add_argument("--json", dest="format", action="store_const", const="json", help="the same as --format json")


def run(args: argparse.Namespace) -> int:
    if args.format == "markdown" and args.base is None and not args.changed:
        raise UserError("--format markdown sums up a change. Pass --base REF too.")
    try:
        plan = make_plan(args.root, selection_from(args), args.base, args.online)
    except Blocked as error:
        print_findings(error.findings)
        return 1
    rows = _rows(plan, with_removed=args.base is not None)
    if args.format == "json":
        print("[" + ",\n ".join(json.dumps(_record(plan, row)) for row in rows) + "]")
    elif plan.comparison and (rows or args.format == "markdown"):
        from rollcall.cli import plan_changes

        if args.format == "markdown":
            print(plan_changes.as_markdown(plan, plan.comparison))
        else:
            print("\n".join([*_table(plan, rows), *plan_changes.as_text(plan, plan.comparison)]))
    elif rows:
        print("\n".join(_table(plan, rows)))
    elif args.changed and plan.comparison:
        print(f"No jobs: no changelog entry since {plan.comparison.base} names a selected entry.")
    else:
        print("No jobs: the master files have no entry.")
    return 0


def _rows(plan: Plan, with_removed: bool) -> list[_Row]:
    if not plan.comparison:
        return [*map(_Row, plan.jobs)]
    changes = plan.comparison.changes
    return [_Row(each.job, each.kind, each.causes) for each in changes if with_removed or each.kind != "removed"]


def _record(plan: Plan, row: _Row) -> dict[str, object]:
    job = row.job
    record = {name: getattr(job.spec, name) for name in ("id", "key", "scenario", "gpus", "nodes", "settings")}
    if job.id in plan.done:
        record["done"] = True
    if job.id in plan.repeats:
        record["repeats"] = plan.repeats[job.id]
    if row.change:
        record |= {"change": row.change, "causes": row.causes, "gpu_hours": job.gpu_hours}
    if reason := _why_exclusive(job):
        record["exclusive"] = reason
    if job.fit:
        phases = {name: round(sum(terms.values()) / GIB, 1) for name, terms in job.fit.memory.phases().items()}
        host = round(job.fit.host_bytes / GIB, 1)
        record["memory"] = {"gpu_gib": phases, "host_gib": host, "fits": job.fit.shortfall() is None}
        record["disk"] = {f"{name}_gib": round(size / GIB, 1) for name, size in job.fit.disk._asdict().items()}
    return record


def _why_exclusive(job: Job) -> str | None:
    return why_exclusive(job.spec, job.runner) if job.runner else None


def _memory(job: Job) -> str:
    if not job.fit:
        return f"{'-':>7}  {'-':>8}  "
    return f"{job.fit.gpu_bytes / GIB:>7.1f}{'!' if job.fit.shortfall() else ' '} {job.fit.host_bytes / GIB:>8.0f}  "


def _table(plan: Plan, rows: list[_Row]) -> Iterator[str]:
    width, estimated = max(len(row.job.id) for row in rows), any(row.job.fit for row in rows)
    change = 13 if plan.comparison else 0
    sizes = f"GPUS  NODES   LIMIT  GPU-HOURS  {'GPU-GIB  HOST-GIB  ' * estimated}"
    yield f"  {'ID':<{width}}  {'CHANGE' * bool(change):<{change}}{sizes}SETTINGS"
    origin = None
    for job, kind, causes in rows:
        if origin != (origin := (job.spec.key, job.spec.origin, kind == "removed")):
            yield printable(_heading(job))
        limit = "{}:{:02}".format(*divmod(job.time_limit_minutes, 60)) + "h"
        sizes = f"{job.spec.gpus:>4}  {job.spec.nodes:>5}  {limit:>6}  {job.gpu_hours:>9,.1f}"
        notes = [*causes, "done" * (job.id in plan.done), "repeat" * (job.id in plan.repeats)]
        remark = "; ".join(filter(None, [*notes, "exclusive" * bool(_why_exclusive(job))]))
        label = printable(f"{job.label} ({remark})".strip() if remark else job.label)
        yield f"  {job.id:<{width}}  {kind:<{change}}{sizes}  {_memory(job) * estimated}{label}".rstrip()
    yield from _totals(plan)


def _totals(plan: Plan) -> Iterator[str]:
    jobs = plan.jobs
    entries = plural(len({job.spec.key for job in jobs}), "entry", "entries")
    hours = sum(job.gpu_hours for job in jobs)
    yield f"\n{plural(len(jobs), 'job')} of {entries}: at most {hours:,.1f} GPU-hours, at their time limits."
    if plan.done:
        left = plan.hours_left(jobs)
        yield f"Already done: {plural(len(plan.done), 'job')}. Left to run: at most {left:,.1f} GPU-hours."
    disks = [job.fit.disk.kept for job in jobs if job.fit and job.id not in plan.done]
    if (kept := sum(disks)) >= GIB:
        yield f"The checkpoints and exports of {plural(len(disks), 'job')} will keep {kept / GIB:,.0f} GiB of disk."
    for reason, count in Counter(plan.repeats.values()).most_common(_MOST_REASONS):
        yield printable(f"{plural(count, 'job')} would repeat finished work, so `submit` asks first: {reason}.")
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
