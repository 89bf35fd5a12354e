"""Write a report on jobs, finished or not: report.html, report.md, jobs.csv and report.json."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store
from rollcall.config.project import load_project
from rollcall.spec import UserError
from rollcall.wording import plural, printable

if TYPE_CHECKING:
    from rollcall.evidence.report.jobs import Job


def configure(parser: argparse.ArgumentParser) -> None:
    summary = "a sweep, a job id, a glob on entry keys, a run folder or a folder of them (default: the last sweep)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=summary)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: reports/SWEEP in the runs folder")
    parser.add_argument("--json", action="store_true", help="print report.json in the place of the verdicts")


def run(args: argparse.Namespace) -> int:
    from rollcall.evidence.report.content import gather
    from rollcall.evidence.report.jobs import Surroundings
    from rollcall.evidence.report.writing import PAGE, as_json, check_destination, write_report

    store = Store.of_project(args.root)
    folders = [target for target in args.targets if "/" in target or Path(target).is_dir()]
    jobs = [job for folder in folders for job in _jobs_in(Path(folder))]
    names = [Path(folder).resolve().name for folder in folders]
    if is_submitted := len(folders) < len(args.targets) or not folders:
        ledger = Ledger(store)
        targets = [target for target in args.targets if target not in folders] or [ledger.last_sweep]
        jobs, names = jobs + _submitted_jobs(ledger, targets), names + targets
    output = args.output or store.root / "reports" / _folder_name(names)
    check_destination(output)

    title = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
    distinct = list({job.folder.resolve(): job for job in jobs}.values())
    gates, passed_on = _configured(args.root)
    content = gather(title, distinct, gates if is_submitted else {}, Surroundings(args.root, store.root, passed_on))
    write_report(content, output, args.root)
    if args.json:
        print(json.dumps(as_json(content)))
        return 0
    for scenario, report, is_gate in content.judgements:
        if is_gate:
            print(printable(f"{report.verdict.upper()} {scenario}: {report.reason}"))
    for each in content.learning:
        print(printable(f"{each.arm}: {each.text}"))
    for line in _left_out(content.jobs):
        print(line)
    print(f"Report: {(output / PAGE).absolute()}")
    return 0


def _left_out(jobs: Sequence[Job]) -> Iterator[str]:
    if dropped := [int(count) for job in jobs if (count := job.figures.get("dropped_prompts"))]:
        most = f"{'up to ' * (min(dropped) < max(dropped))}{plural(max(dropped), 'training prompt')}"
        yield f"{plural(len(dropped), 'job')} dropped {most} for being longer than `max-prompt-len`."
    for figure, where in {"failed_samples": "in training", "eval_failed_samples": "in the last evaluation"}.items():
        if counts := [int(count) for job in jobs if (count := job.figures.get(figure))]:
            yield f"{plural(sum(counts), 'sample')} of {plural(len(counts), 'job')} failed {where}, without a score."


def _jobs_in(folder: Path) -> list[Job]:
    from rollcall.evidence.report.jobs import Job

    specs = [*folder.glob("spec.json")] or sorted(folder.glob("*/spec.json"))
    if not specs:
        raise UserError(f"{folder} is no run folder, and holds none. A run folder has a spec.json.")
    return [Job(spec.parent.name, spec.parent) for spec in specs]


def _submitted_jobs(ledger: Ledger, targets: list[str]) -> list[Job]:
    from rollcall.evidence.report.jobs import Job

    infos = [ledger.jobs[job_id] for job_id in ledger.select(targets)]
    jobs = [Job(info.id, ledger.store.run(info.id).root, info.key, label=info.label) for info in infos]
    try:
        states = job_states(ledger, infos)
    except UserError as error:  # a copy of the runs on a laptop, say
        print(f"{error} The report goes by the run folders alone.", file=sys.stderr)
        return jobs
    for job, state in zip(jobs, states, strict=True):
        job.state = state.state
        job.note = "\n".join([state.failure.message, *state.failure.lines]) if state.failure else state.reason or ""
        if state.gate_skipped_by:
            job.note = f"{job.note}\nThe gate before it was skipped by {state.gate_skipped_by}.".lstrip()
    return jobs


def _configured(root: Path) -> tuple[dict[tuple[str, str], dict[str, Any]], list[str]]:
    """The gates, and the variables that runners pass on. Without a sound config, the jobs know their own."""
    try:
        project = load_project(root)
        entries, runners = project.entries, project.runners
    except UserError:
        return {}, []
    scenarios = {(entry.key, each.name): each for entry in entries for each in entry.scenarios if each.complete}
    gates = {place: gate for place, each in scenarios.items() if (gate := each.sound(each.mapping).get("gate"))}
    return gates, [name for runner in runners.values() for name in runner.env]


def _folder_name(names: list[str]) -> str:
    return "".join(c if c.isalnum() or c in "-+" else "_" for c in "+".join(names))[:80] or "runs"
