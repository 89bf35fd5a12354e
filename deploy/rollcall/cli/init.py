"""Write a working project: configs, changelog, demo data, launchers and the pre-commit hook. No file is overwritten."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from rollcall.cli.schema import write_schemas
from rollcall.config.changelog_edit import with_entry
from rollcall.config.paths import CHANGELOG, kit_dir
from rollcall.config.project import Project
from rollcall.config.tree import WorkTree

_STARTER_FILES = ("configs/*-master.yaml", "configs/runners.yaml", "configs/policy.yaml", "configs/data/demo.jsonl")
_CHANGELOG_HEADER = b"""\
# yaml-language-server: $schema=configs/schemas/changelog.json
# What changed in the master configs, oldest first. `rollcall changelog add` appends an entry.
"""
_PRE_COMMIT_CONFIG = """\
repos:
- repo: local
  hooks:
  - id: rollcall-check
    name: rollcall check
    entry: rollcall check
    language: system
    pass_filenames: false
    always_run: true
    verbose: true  # show warnings too
"""
_NEXT_STEPS = """
Next{there}:
  rollcall plan                          list the jobs
  rollcall run smollm2-bf16-cpu-vllm     train a small model on this machine (needs rollcall[train])
  rollcall images lock                   pin the images, before a first Slurm job
  git init && pre-commit install         check every commit (needs pre-commit)"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", metavar="DIR", help="default: the current folder")


def run(args: argparse.Namespace) -> int:
    root = (args.root if args.project else Path.cwd()) / Path(args.folder).expanduser()
    # A project that has master files keeps its own entries, runners and history.
    is_new = not Project(root, WorkTree(root)).master_paths
    for name, content in _files(is_new):
        path = root / name
        if path.exists():
            print(f"kept   {name}")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if path.suffix == ".sh":
            path.chmod(0o755)
        print(f"wrote  {name}")
    print(f"wrote  {write_schemas(root).relative_to(root)}/")
    for name, needed in {".gitignore": "runs", ".pre-commit-config.yaml": "rollcall"}.items():
        if needed not in (root / name).read_text(errors="replace"):
            print(f"\nAdd this to your {name}:\n{dict(_files(is_new=False))[name].decode()}", end="")
    if is_new:
        print(_NEXT_STEPS.format(there="" if root == Path.cwd() else f", in {root}"))
    return 0


def _files(is_new: bool) -> Iterator[tuple[str, bytes]]:
    kit = kit_dir()
    for pattern in (*(_STARTER_FILES if is_new else ()), "runners/launch_*.sh"):
        yield from ((path.relative_to(kit).as_posix(), path.read_bytes()) for path in sorted(kit.glob(pattern)))
    if is_new:
        keys = [entry.key for entry in Project(kit, WorkTree(kit)).entries]
        changelog = with_entry(CHANGELOG, _CHANGELOG_HEADER, keys, ["Start from Rollcall's example entries"], "TBD")
        yield CHANGELOG, changelog.rstrip() + b"  # rollcall: allow changelog -- written by `rollcall init`\n"
    yield ".pre-commit-config.yaml", _PRE_COMMIT_CONFIG.encode()
    yield ".gitignore", b"/runs/\n"
