"""Keep perf-changelog.yaml in step with the master configs."""

from __future__ import annotations

import argparse

from rollcall.api.changelog import add_entry, restore_entries
from rollcall.api.dialogue import Blocked
from rollcall.cli.findings import print_findings
from rollcall.config.problem import listing
from rollcall.wording import plural


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", dest="action", metavar="COMMAND", required=True)
    summary = "append an entry that names what changed; the rest of the file is left as it is"
    add = commands.add_parser("add", help=summary, description=summary)
    add.add_argument("keys", nargs="*", metavar="KEY", help="keys or globs (default: what changed and has no entry)")
    add.add_argument(
        "-m",
        "--description",
        action="append",
        required=True,
        metavar="TEXT",
        help="what changed and why; may be repeated",
    )
    add.add_argument("--pr-link", default="TBD", metavar="URL", help="the pull request (default: TBD)")
    summary = "keep both sides of a merge conflict, and put back the entries that were removed"
    for command in (add, commands.add_parser("restore", help=summary, description=summary)):
        command.add_argument("--base", metavar="REF", help="the commit to compare with")


def run(args: argparse.Namespace) -> int:
    if args.action == "restore":
        path, count, is_changed = restore_entries(args.root, args.base)
        done = f"Restored {plural(count, 'entry', 'entries')} to {path}. Stage it with `git add`."
        print(done if is_changed else f"Nothing to restore: {path} has no conflict, and has lost no entry.")
        return 0
    try:
        path, keys, attributes = add_entry(args.root, args.keys, args.description, args.pr_link, args.base)
    except Blocked as error:
        print_findings(error.findings)
        return 1
    if keys:
        print(f"Added an entry for {listing(keys)} to {path}.")
    else:
        print("Nothing to add: each changed entry is in the changelog. To record another change, name its KEY.")
    if attributes:
        print(f"Set `merge=union` for it in {attributes}, so that branches' entries merge. Commit that file too.")
    return 0
