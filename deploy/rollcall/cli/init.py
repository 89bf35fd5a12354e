"""Write a working project: configs, changelog, demo data, launchers and the pre-commit hook. No file is overwritten."""

from __future__ import annotations

import argparse
from pathlib import Path

from rollcall.api.starter import EXAMPLES, write_project

_NEXT_STEPS = """
Next{there}:
  rollcall plan                                  list the jobs
  rollcall run {key:33} train a small model on this machine (needs the `train` extra)
  rollcall images lock                           pin the images, before a first Slurm job
  git init && pre-commit install                 check every commit (needs pre-commit)"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", metavar="DIR", help="default: the current folder")
    parser.add_argument("--example", choices=EXAMPLES, help="start from this example project, with its data and README")


def run(args: argparse.Namespace) -> int:
    root = (args.root if args.project else Path.cwd()) / Path(args.folder).expanduser()
    started = write_project(root, args.example)
    for name, is_written in started.files.items():
        print(f"{'wrote' if is_written else 'kept':5}  {name}")
    print(f"wrote  {started.schemas.relative_to(root)}/")
    for name, text in started.additions.items():
        print(f"\nAdd this to your {name}:\n{text}", end="")
    if started.is_new:
        key = "smollm2-bf16-cpu-vllm" + (f"-{args.example}" if args.example else "")
        print(_NEXT_STEPS.format(key=key, there="" if root == Path.cwd() else f", in {root}"))
    return 0
