"""Pin the entries' container images to digests, and look after the imported ones."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys

from rollcall.api.dialogue import Blocked
from rollcall.api.locking import lock_images
from rollcall.cli import images_cache
from rollcall.cli.findings import print_findings
from rollcall.config.paths import IMAGE_LOCK
from rollcall.wording import plural


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = f"pin each tag to its digest and architectures, in {IMAGE_LOCK}"
    lock = commands.add_parser("lock", help=summary, description=summary)
    lock.add_argument("--update", action="store_true", help="look locked tags up again, and move their pins")
    lock.add_argument("--json", action="store_true", help="print the pins as JSON")
    lock.set_defaults(action=_lock)
    summary = "add Python packages to the overlay, for a reward or tool that imports them"
    add = commands.add_parser("add", help=summary, description=summary)
    add.add_argument("packages", nargs="+", metavar="PACKAGE", help="as in trl or trl==1.21.0")
    add.set_defaults(action=_add)
    images_cache.add_commands(commands)


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _add(args: argparse.Namespace) -> int:
    from rollcall.api.packages import add_packages

    try:
        overlays = add_packages(args.root, args.packages)
    except Blocked as error:
        print_findings(error.findings)
        return 1
    for overlay in overlays:
        for note in overlay.notes:
            print(note)
        if overlay.added:
            pins = ", ".join(f"{name} {version}" for name, version in overlay.added.items())
            print(f"Added {pins} to {overlay.name}. Commit that file.")
    return 0


def _lock(args: argparse.Namespace) -> int:
    try:
        locked = lock_images(args.root, args.update)
    except Blocked as error:
        print_findings(error.findings)
        return 1
    print_findings(locked.findings)
    for name, why in locked.unknown_architectures.items():
        print(f"The architectures of {name} are unknown: {why}.", file=sys.stderr)
    if args.json:
        print(json.dumps([{"image": name, **dataclasses.asdict(pin)} for name, pin in locked.pins.items()], indent=2))
    else:
        for name, pin in locked.pins.items():
            state = "added" if name not in locked.earlier else "kept" if pin == locked.earlier[name] else "moved"
            print(f"{state:<5}  {name}  {pin.digest[:19]}  {','.join(pin.architectures)}")
        print(f"{len(locked.pins)} of {plural(locked.images, 'image')} locked in {IMAGE_LOCK}.")
    return int(locked.failed)
