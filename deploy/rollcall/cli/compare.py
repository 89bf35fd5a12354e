"""Judge candidates against a baseline. Only a pass exits 0.

An arm is a run folder or a job id, several of them joined by commas, or settings such as logp=fused, which pick
jobs of your last sweep.
"""

from __future__ import annotations

import argparse
import json
import math
import re
from typing import Any

from rollcall.api.comparing import compare_arms, parse_value
from rollcall.cli.gate_text import gate_text
from rollcall.config.schema import source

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
    parser.add_argument("--across-code", action="store_true", help="allow other code and packages, and name them")
    parser.add_argument("--among", metavar="TARGET", help="the sweep or entry keys that settings pick jobs of")
    parser.add_argument("--json", action="store_true", help="print the verdict and all figures as JSON")
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    if args.require and (args.gate not in (None, "metrics") or args.min_gain):
        args.refuse("--require makes a gate on metrics, which takes no other --gate and no --min-gain")
    options = {"kind": "metrics" if args.require else args.gate, "require": args.require, "min-gain": args.min_gain}
    gate = {name: value for name, value in options.items() if value}
    report = compare_arms(args.root, [args.baseline, *args.candidates], gate, args.arm, args.among, args.across_code)
    print(json.dumps(report.to_json(), indent=2) if args.json else gate_text(report, with_rules=True))
    return 0 if report.verdict == "pass" else 1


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
    is_limit, value = words[1].startswith("at-"), parse_value(amount or "")
    is_number = type(value) in (int, float) and math.isfinite(value) and (is_limit or value >= 0)
    if not is_number and (is_limit or (amount and not re.fullmatch(r"[0-9]+(\.[0-9]+)?%", amount))):
        wanted = "a number" if is_limit else "nothing, a number of 0 or more, or a share such as 5%"
        raise argparse.ArgumentTypeError(f"`{relation}` must be followed by {wanted}")
    return {"metric": metric, "is": relation} | ({"limit" if is_limit else "by": value} if amount else {})
