"""Adds the options that several commands share, and reads the selection of jobs from them."""

from __future__ import annotations

import argparse

from rollcall.api.paths import project_path
from rollcall.sweep.select import Selection


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("keys", nargs="*", metavar="KEY", help="a glob on entry keys (default: every entry)")
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="read this master file only")
    parser.add_argument("--changed", action="store_true", help="only the entries that new changelog entries name")
    for flag, summary in {
        "--where": "only jobs with this value, as in tp=4,8 or name=pregate",
        "--set": "replace a setting, as in steps=2, rollout.enforce-eager=true or 'seed=[0,1]'",
    }.items():
        parser.add_argument(flag, action="append", default=[], type=_assignment, metavar="NAME=VALUE", help=summary)


def selection_from(args: argparse.Namespace) -> Selection:
    configs = [project_path(args.root, name) for name in args.config]
    return Selection(args.keys, configs, args.changed, args.where, args.set)


def add_yes_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-y", "--yes", action="store_true", help="agree to run changed jobs from the start, and to their cost"
    )


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or not value.strip():
        raise argparse.ArgumentTypeError(f"`{text}` is not NAME=VALUE")
    return name.strip(), value.strip()
