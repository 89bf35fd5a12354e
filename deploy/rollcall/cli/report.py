"""Write a report on jobs, finished or not: report.html, report.md, jobs.csv and report.json."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rollcall.cli.targets import warn
from rollcall.wording import inert, plural, printable

if TYPE_CHECKING:
    from rollcall.evidence.report.jobs import Job


def configure(parser: argparse.ArgumentParser) -> None:
    summary = "what `status` takes, a run folder or a folder of them (default: your last sweep)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=summary)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: reports/SWEEP in the runs folder")
    parser.add_argument("--json", action="store_true", help="print report.json in the place of the verdicts")


def run(args: argparse.Namespace) -> int:
    from rollcall.api.reporting import report  # not on top, so that --help need not load the charts' libraries
    from rollcall.evidence.report.writing import as_json

    content, page = report(args.root, args.targets, args.output, warn)
    if args.json:
        print(json.dumps(as_json(content)))
        return 0
    for scenario, judged, is_gate in content.judgements:
        if is_gate:
            print(inert(printable(f"{judged.verdict.upper()} {scenario}: {judged.reason}")))
            for ground in (each for each in judged.grounds if each not in judged.reason):
                print(inert(f"  decided by {ground}"))
    for each in content.learning:
        print(inert(printable(f"{each.arm}: {each.text}")))
    for advice, cases, more in content.sicknesses:
        lines = [f"{job.id} {job.label}".strip() + f": {each.text}: {each.figures}" for job, each in cases]
        print(inert("\n".join([*lines, *[f"... and {more:,} more"] * bool(more), f"  {advice}"])))
    for line in _left_out(content.jobs):
        print(line)
    print(f"Report: {page}")
    return 0


def _left_out(jobs: Sequence[Job]) -> Iterator[str]:
    if dropped := [int(count) for job in jobs if (count := job.figures.get("dropped_prompts"))]:
        most = f"{'up to ' * (min(dropped) < max(dropped))}{plural(max(dropped), 'training prompt')}"
        yield f"{plural(len(dropped), 'job')} dropped {most} for being longer than `max-prompt-len`."
    for figure, where in {"failed_samples": "in training", "eval_failed_samples": "in the last evaluation"}.items():
        if counts := [int(count) for job in jobs if (count := job.figures.get(figure))]:
            yield f"{plural(sum(counts), 'sample')} of {plural(len(counts), 'job')} failed {where}, without a score."
