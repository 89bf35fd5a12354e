"""Finds the subcommand, and reads its arguments.

A subcommand is a module of this package with `configure(parser)` and `run(args) -> int`. Only the one that was asked
for is imported.
"""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Sequence
from pathlib import Path

from rollcall.config.paths import find_root

COMMANDS = {
    "init": "write a working project",
    "check": "run the rules on the configs and scripts",
    "plan": "list the jobs, their GPUs and GPU-hours",
    "try": "show a task's prompts and its rewards' verdicts, without a model",
    "submit": "check, then queue jobs",
    "run": "submit, with live progress and a closing summary",
    "status": "show the state of a sweep or job",
    "sweeps": "list the sweeps, with their names and states",
    "logs": "print a job's log",
    "samples": "show a job's prompts, replies and rewards",
    "cancel": "stop a sweep or job",
    "retry": "resume failed, lost and cancelled jobs",
    "compare": "judge candidate runs against a baseline",
    "report": "draw a sweep as HTML, Markdown, CSV and JSON",
    "verify": "check a run or report against its SHA-256 inventory",
    "export": "write a job's model at a kept step, for Hugging Face",
    "usage": "show the GPU-hours and disk really used",
    "clean": "free the checkpoints that are no longer needed",
    "images": "lock, import, list or prune container images",
    "changelog": "add or restore entries of perf-changelog.yaml",
    "gym": "write a task of reasoning-gym as data",
    "doctor": "check this site's Slurm, enroot and filesystems",
    "schema": "print the JSON Schemas, or write them for editors",
    "completion": "print the shell's completion script",
}


def _common_options() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(prog="rollcall", add_help=False, allow_abbrev=False)
    common.add_argument("-C", dest="project", metavar="DIR", help="the project root (default: here, or above)")
    return common


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    """Builds the parser, with the options of only the command that `words` begin with."""
    description = "Check, plan and run RL post-training sweeps on Slurm or on this machine."
    parser = argparse.ArgumentParser(prog="rollcall", description=description, parents=[_common_options()])
    parser.add_argument("--version", action="version", version=_version() if "--version" in words else "")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        if name not in words[:1]:
            commands.add_parser(name, help=summary)
            continue
        module = importlib.import_module(f"rollcall.cli.{name}")
        command = commands.add_parser(name, help=summary, description=module.__doc__, parents=[_common_options()])
        module.configure(command)
        command.set_defaults(run_command=module.run)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    if "_ARGCOMPLETE" in os.environ:  # the shell is asking
        from rollcall.cli import completion

        completion.answer(_parser([word for word in completion.typed_words() if word in COMMANDS]))
    options, rest = _common_options().parse_known_args(argv)  # first, so that -C may stand anywhere
    parser = _parser(rest)
    args = parser.parse_args(rest or ["--help"])

    args.project = options.project
    args.root = Path(options.project).expanduser().resolve() if options.project else find_root(Path.cwd())
    if not args.root.is_dir() and args.command != "init":
        parser.error(f"-C {options.project}: there is no such folder")
    return args


def _version() -> str:
    from importlib.metadata import version

    return f"rollcall {version('rollcall')}"
