"""Adds the commands `images import`, `images list` and `images prune`."""

from __future__ import annotations

import argparse
import json
from typing import Any

from rollcall.api.dialogue import Blocked
from rollcall.api.images import cached_images, import_images, prune_images
from rollcall.cli.selection import add_selection_options, add_yes_option, selection_from
from rollcall.cli.terminal import Terminal
from rollcall.cluster.images import cache


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("import", help="import images and build their overlays on this machine, ahead")
    add_selection_options(parser)
    parser.add_argument("--with-inputs", action="store_true", help="also download the models and data into HF_HOME")
    parser.set_defaults(action=_import)

    parser = subparsers.add_parser("list", help="list the imported images and their overlays")
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    parser.set_defaults(action=_list)

    parser = subparsers.add_parser("prune", help="remove what no entry and no queued or running job uses")
    add_yes_option(parser)
    parser.set_defaults(action=_prune)


def _import(args: argparse.Namespace) -> int:
    try:
        return 0 if import_images(args.root, selection_from(args), args.with_inputs, Terminal()) else 1
    except Blocked:  # the findings have been printed
        return 1


def _list(args: argparse.Namespace) -> int:
    items = cached_images(args.root, Terminal())
    if args.json:
        print(json.dumps([item._asdict() | {"path": str(item.path)} for item in items]))
    else:
        print("\n".join(map(_line, items)) or "No image has been imported.")
    return 0


def _prune(args: argparse.Namespace) -> int:
    items = cached_images(args.root, Terminal())
    unused = [item for item in items if not item.used]
    print("\n".join(map(_line, unused)) or "Nothing to prune.", flush=True)
    if not prune_images(args.root, unused, args.yes, Terminal()):
        return 1
    if unused:
        print(f"Freed {sum(item.bytes for item in unused) / 2**30:.1f} GiB.")
    return 0


def _line(item: cache.Cached) -> str:
    use = "used" if item.used else "unused"
    return f"{item.kind:7}  {item.bytes / 2**30:6.1f} GiB  {use:6}  {item.arch:7}  {item.image}"
