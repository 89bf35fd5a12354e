"""Judge candidates against a baseline. Only a pass exits 0.

An arm is a run folder or a job id, several of them joined by commas, or settings such as logp=fused, which pick
jobs of the last sweep.
"""

from __future__ import annotations

import argparse
import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcall.cli.gate_text import gate_text
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.config.schema import source
from rollcall.spec import UserError

if TYPE_CHECKING:
    from rollcall.evidence.run import Run

_SHARE = r"[0-9]{1,2}(\.[0-9]+)?%"


def configure(parser: argparse.ArgumentParser) -> None:
    kinds = source("master")["definitions"]["rl"]["properties"]["gate"]["properties"]["kind"]["enum"]
    parser.add_argument("baseline", metavar="BASELINE")
    parser.add_argument("candidates", nargs="+", metavar="CANDIDATE")
    parser.add_argument("--gate", choices=kinds, help="default: the jobs' own gate, or else what fits the runs")
    parser.add_argument(
        "--require",
        action="append",
        type=_requirement,
        metavar="'METRIC IS [MARGIN]'",
        help="for a gate on metrics, such as 'perf/step_s lower 5%%' or 'train/kl at-most 0.1'",
    )
    parser.add_argument("--min-gain", type=_share, metavar="SHARE", help="of a time or memory (default: 2%%)")
    parser.add_argument(
        "--arm",
        action="append",
        default=[],
        metavar="SETTING",
        help="what the runs may differ in (default: the one setting in which they do)",
    )
    parser.add_argument("--among", metavar="TARGET", help="the sweep or entry keys that settings pick jobs of")
    parser.add_argument("--json", action="store_true", help="print the verdict and all figures as JSON")
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    from rollcall.evidence.comparison import compare
    from rollcall.evidence.currency import mark_outdated

    if args.require and (args.gate not in (None, "metrics") or args.min_gain):
        args.refuse("--require makes a gate on metrics, which takes no other --gate and no --min-gain")
    words = [args.baseline, *args.candidates]
    named = [name for word in words for name in _settings(word)]
    options = {"kind": "metrics" if args.require else args.gate, "require": args.require, "min-gain": args.min_gain}
    gate = {name: value for name, value in options.items() if value}
    arms = [_runs(word, args) for word in words]
    mark_outdated((each for runs in arms for each in runs), args.root, Store.of_project(args.root).root)
    report = compare(arms, gate, [*args.arm, *named])
    print(json.dumps(report.to_json(), indent=2) if args.json else gate_text(report, with_rules=True))
    return 0 if report.verdict == "pass" else 1


def _runs(word: str, args: argparse.Namespace) -> list[Run]:
    from rollcall.evidence.run import Run

    if Path(word).is_dir():
        return [Run(Path(word))]
    if not (wanted := _settings(word)):
        return [Run(folder) for part in word.split(",") for folder in _folders(part, args.root)]
    ledger = Ledger(Store.of_project(args.root))
    folders = [ledger.store.run(job_id) for job_id in ledger.select([args.among] if args.among else [])]
    runs = [Run(folder.root) for folder in folders if folder.spec.exists()]
    if picked := [each for each in runs if each.has(wanted)]:
        return picked
    raise UserError(f"no started job of {args.among or ledger.last_sweep} has {word}. See `rollcall status`.")


def _folders(word: str, project: Path) -> list[Path]:
    if word and Path(word).is_dir():
        return [Path(word)]
    if "/" in word:
        raise UserError(f"{word} is no folder. Give a run folder, a job id, or a setting such as logp=fused.")
    ledger = Ledger(Store.of_project(project))
    return [ledger.store.run(job_id).root for job_id in ledger.select([word])]


def _settings(word: str) -> dict[str, Any]:
    if Path(word).is_dir() or not re.match(r"[\w.-]+=", word):
        return {}
    return {name: _value(text) for name, _, text in (part.partition("=") for part in word.split(","))}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _share(text: str) -> str:
    if not re.fullmatch(_SHARE, text):
        raise argparse.ArgumentTypeError(f"{text!r} is no share such as 5%")
    return text


def _requirement(text: str) -> dict[str, Any]:
    relations = source("master")["definitions"]["requirement"]["properties"]["is"]["enum"]
    words = text.split()
    if len(words) not in (2, 3) or words[1] not in relations:
        raise argparse.ArgumentTypeError(f"write a metric, one of {', '.join(relations)}, and a margin or limit")
    metric, relation, amount = [*words, None][:3]
    is_limit, value = words[1].startswith("at-"), _value(amount or "")
    is_number = type(value) in (int, float) and math.isfinite(value) and (is_limit or value >= 0)
    if not is_number and (is_limit or (amount and not re.fullmatch(r"[0-9]+(\.[0-9]+)?%", amount))):
        wanted = "a number" if is_limit else "nothing, a number of 0 or more, or a share such as 5%"
        raise argparse.ArgumentTypeError(f"`{relation}` must be followed by {wanted}")
    return {"metric": metric, "is": relation} | ({"limit" if is_limit else "by": value} if amount else {})
