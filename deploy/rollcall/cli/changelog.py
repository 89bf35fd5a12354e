"""Keep perf-changelog.yaml in step with the master configs."""

from __future__ import annotations

import argparse
from fnmatch import filter as matching

from rollcall.checks.changes import unrecorded_changes
from rollcall.checks.context import Context
from rollcall.checks.engine import as_findings
from rollcall.checks.review import open_context
from rollcall.cli.findings import print_findings
from rollcall.config.changelog_edit import with_entry
from rollcall.config.problem import listing
from rollcall.spec import UserError, write_atomically
from rollcall.spec.typos import did_you_mean


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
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
    add.add_argument("--base", metavar="REF", help="the commit to compare with")


def run(args: argparse.Namespace) -> int:
    context, _ = open_context(args.root, base=args.base)
    project = context.project
    if unreadable := [problem for file in project.masters if not file.document.readable for problem in file.problems]:
        print_findings(as_findings(context, "schema", unreadable))
        return 1
    if not all(line.strip() for line in args.description):
        raise UserError("-m is empty. Say what changed and why.")
    changed = _unrecorded(context, also_since_head=args.base is None)
    known = [*changed, *(entry.key for entry in project.entries)]
    for key in args.keys:
        if not matching(known, key):
            raise UserError(f"no entry matches `{key}`.{did_you_mean(key, known)}")
    if not args.keys and not context.base:
        raise UserError(
            "without git, nothing says what changed. Name the entries: `rollcall changelog add KEY -m ...`."
        )
    if not args.keys and not changed:
        print("Nothing to add: each changed entry is in the changelog. To record another change, name its KEY.")
        return 0
    keys, path = args.keys or changed, project.changelog_path
    content = with_entry(path, project.tree.read(path) or b"", keys, args.description, args.pr_link)
    write_atomically((args.root / path).resolve(), content)
    print(f"Added an entry for {listing(keys)} to {path}.")
    return 0


def _unrecorded(context: Context, also_since_head: bool) -> list[str]:
    """What `submit` would miss in the changelog, and what the hook would."""
    bases = [context.base, context.base.earlier] if context.base else []
    if bases and also_since_head:
        bases.append(open_context(context.project.root, base="HEAD")[0].base)
    changes = [change for base in bases if base for change in unrecorded_changes(context.project, base.project)]
    return list(dict.fromkeys(change.entry.key for change in changes))
