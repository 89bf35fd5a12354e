"""Run the rules on the configs, the changelog and the scripts. In a git hook, it judges what is staged."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from rollcall.api.paths import project_path
from rollcall.checks.finding import Finding, blocks
from rollcall.checks.review import Review, review, roots_to_review
from rollcall.checks.rules import RULES
from rollcall.cli.findings import print_findings, tally
from rollcall.cli.formats import FORMATS
from rollcall.config.git import Git
from rollcall.config.problem import listing
from rollcall.spec.typos import did_you_mean
from rollcall.wording import plural, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="report on these files only")
    parser.add_argument("--base", metavar="REF", help="compare with this commit, and report only what is new since")
    parser.add_argument("--offline", action="store_true", help="look no image up")
    parser.add_argument("--strict", action="store_true", help="make warnings block")
    parser.add_argument("--select", type=_rules, default=RULES, metavar="RULE,…", help="run these rules only")
    parser.add_argument("--format", choices=["text", *FORMATS], default="text", help="default: text")
    parser.add_argument("--json", dest="format", action="store_const", const="json", help="the same as --format json")


def run(args: argparse.Namespace) -> int:
    if args.project or args.files:
        return _check(args.root, args)
    statuses = []
    for root in roots_to_review(args.root):
        if root != args.root:
            print(f"In {printable(str(root.relative_to(args.root)))}/:", file=sys.stderr, flush=True)
        statuses.append(_check(root, args))
        sys.stdout.flush()
    return max(statuses)


def _check(root: Path, args: argparse.Namespace) -> int:
    files = [project_path(root, name) for name in args.files]
    result = review(root, args.select, files, args.base, offline=args.offline, strict=args.strict)
    if args.format == "text":
        print_findings(result.findings, sys.stdout)
        print(_summary(result))
    elif args.format in ("github", "sarif"):
        print(FORMATS[args.format](_from_repository_root(result.findings, root)))
    else:
        print(FORMATS[args.format](result.findings))
    return 1 if blocks(result.findings) else 0


def _from_repository_root(findings: list[Finding], root: Path) -> list[Finding]:
    """Makes the findings' paths relative to the repository, since GitHub's annotations find their lines by those."""
    git = Git.find(root)
    prefix = Path(git.prefix if git else "")
    return [replace(f, place=replace(f.place, file=(prefix / f.place.file).as_posix())) for f in findings]


def _summary(result: Review) -> str:
    context = result.context
    scope = (
        plural(len(context.only_files), "file")
        if context.only_files
        else plural(len(context.entries), "entry", "entries")
    )
    line = f"{tally(result.findings)} in {scope}."
    if not context.base:
        return f"{line} Without git, changes were not compared with the changelog."
    return f"{line} Not shown: {result.older} from before {result.since}." if result.older else line


def _rules(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in RULES:
            hint = did_you_mean(name, RULES) or f" The rules are {listing(RULES, len(RULES))}."
            raise argparse.ArgumentTypeError(f"there is no rule `{name}`.{hint}")
    return names
