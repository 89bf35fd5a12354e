"""Write a task of reasoning-gym as train.jsonl and test.jsonl, which share no question."""

from __future__ import annotations

import argparse
from pathlib import Path

from rollcall.api.comparing import parse_value
from rollcall.api.gym import write_gym_data
from rollcall.spec import UserError

_MOST_ROWS = 1_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", help="its name in reasoning-gym, such as countdown")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=2000, metavar="N", help="for training (default: 2000)")
    parser.add_argument("--test-rows", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="an option, such as seed=1")


def run(args: argparse.Namespace) -> int:
    counts = {"train": args.rows, "test": args.test_rows}
    if not all(1 <= count <= _MOST_ROWS for count in counts.values()):
        raise UserError(f"Give --rows and --test-rows from 1 to {_MOST_ROWS:,}.")
    options = {name: parse_value(text) for name, _, text in (each.partition("=") for each in args.set)}
    train, test = write_gym_data(args.task, args.folder, counts, options)
    print(f"Wrote {train} and {test}. Score them with `reward: reasoning-gym`.")
    return 0
