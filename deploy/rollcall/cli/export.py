"""Write a job's model at a step that it keeps as a Hugging Face folder. It needs neither a GPU nor torch."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from rollcall.api.exporting import export_job
from rollcall.api.following import find_job
from rollcall.cli.targets import add_job, complain, warn
from rollcall.cli.terminal import Terminal


class _Aside(Terminal):
    """Keeps stdout for the path, so that a script can use it."""

    def tell(self, text: str) -> None:
        self.warn(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("--step", default="last", help="a step from 1 on, best (on held-out data) or last (default)")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: exports/JOB-step-N among the runs")
    parser.add_argument("--model", type=Path, metavar="DIR", help="the model that the job began with, if it has moved")
    parser.add_argument("--json", action="store_true", help="print the job, step, held-out score and path as JSON")


def run(args: argparse.Namespace) -> int:
    ledger, job = find_job(args.root, args.targets, complain)
    export = export_job(args.root, ledger, job, args.step, args.output, args.model, _Aside())
    if args.json:
        print(json.dumps(vars(export), default=str))
        return 0
    for note in export.notes:
        complain(note)
    score = "" if export.eval_reward is None else f", with a held-out reward of {export.eval_reward:.3f},"
    score = score if export.eval_loss is None else f", with a held-out loss of {export.eval_loss:.4f},"
    warn(f"Step {export.step} of {export.job}{score} is {'now' if export.is_new else 'already'} in:")
    print(export.path)
    return 0
