"""Show the state, step, reward and symptoms of jobs, and why they failed. Exits 1 on a failed, lost or blocked job."""

from __future__ import annotations

import argparse
import json

from rollcall.cli import job_text
from rollcall.cli.symptom_text import Symptoms
from rollcall.cli.targets import add_targets, targeted
from rollcall.cli.watching import Progress
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.selecting import NoneSelected, names_among
from rollcall.cluster.state.states import job_states

_MOST_ROWS = 50


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument("-w", "--watch", action="store_true", help="keep the table live until the jobs have ended")
    parser.add_argument("--all", action="store_true", help=f"list every job, not only {_MOST_ROWS}")
    parser.add_argument("--json", action="store_true", help="print every job as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        ledger, jobs = targeted(args)
    except NoneSelected as answer:
        print("[]" if args.json else answer)
        return 0
    if args.watch:
        states = Progress(ledger, jobs, with_steps=False, quiet=args.json).follow()
    else:
        states = job_states(ledger, jobs)
    states, symptoms = with_outdated(ledger, states), Symptoms(ledger.store)
    if args.json:
        print(json.dumps([job_text.as_json(ledger.store, state, symptoms) for state in states]))
    else:
        print(job_text.table(states, symptoms, None if args.all else _MOST_ROWS))
        print(f"\n{'' if names_among(args.targets) else f'{ledger.last_sweep}, '}{job_text.tally(states)}")
        if len(states) == 1 and states[0].state in ("succeeded", "outdated"):
            print(f"\n{job_text.result_text(ledger.store, states[0])}")
        explainers = (job_text.outdated_text, job_text.unsubmitted_text, symptoms.text, job_text.failures_text)
        for causes in filter(None, (explain(states) for explain in explainers)):
            print(f"\n{causes}")
    return 1 if any(state.failure for state in states) else 0
