"""The options that `plan`, `submit` and `run` share."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from rollcall.spec import UserError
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


def project_path(root: Path, name: str) -> str:
    """A file named on the command line, found in the current folder or the project: relative to the root if inside."""
    found = [Path(os.path.abspath(folder / name)) for folder in (Path.cwd(), root)]  # noqa: PTH100 (keeps links)
    found = [path.parent.resolve() / path.name for path in found if path.is_file()]
    if not found:
        raise UserError(f"{name}: there is no such file.")
    inside = [path.relative_to(root) for path in found if path.is_relative_to(root)]
    return (inside or found)[0].as_posix()


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or not value.strip():
        raise argparse.ArgumentTypeError(f"`{text}` is not NAME=VALUE")
    return name.strip(), value.strip()
