"""Free the checkpoints and compile caches that are no longer needed. It shows them first, and then asks.

Results, metrics, samples, logs and trained models always stay, so no finished job runs again.
"""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Iterator

from rollcall.api.cleaning import Cleaning, Item, Reason, clean, plan_cleaning
from rollcall.api.phrases import step_list
from rollcall.cli.columns import aligned
from rollcall.cli.targets import add_targets, complain
from rollcall.cli.terminal import Terminal
from rollcall.evidence.usage_sums import size_text
from rollcall.spec.compiled import KEPT_DAYS
from rollcall.wording import plural

_GOING: dict[Reason, str] = {
    "older": "not needed to go on",
    "leftover": "left by a writer that was killed",
    "finished": "its model stays; more `steps` would train these again",
    "stopped": "`retry` would train these steps again",
    "unused": f"unused for {KEPT_DAYS} days, or left by a writer that was killed",
}
_STAYING: dict[Reason, str] = {
    "finished": "for finished jobs to go on from, with more `steps`. --finished frees these.",
    "stopped": "for stopped jobs to resume from. `rollcall clean --stopped TARGET` frees these.",
    "best": "of the best evaluations. Each can go after `rollcall export JOB --step best`.",
    "active": "of jobs that are running or waiting.",
    "parent": "that a waiting job, or a `from` in the configs, goes on from.",
    "continued": "of stopped jobs that cannot start over, since they went on from others.",
    "only": "of finished jobs whose own model is gone.",
    "foreign": "of other users.",
    "compiled": "that lately made jobs start sooner. Removing .compiled from the runs folder costs only that.",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser, default="all jobs")
    parser.add_argument("--finished", action="store_true", help="also the last checkpoints of jobs that succeeded")
    parser.add_argument("--stopped", action="store_true", help="also those of the named jobs that ended unfinished")
    answer = parser.add_mutually_exclusive_group()
    answer.add_argument("-y", "--yes", action="store_true", help="free it without asking")
    answer.add_argument("--dry-run", action="store_true", help="only show it")
    parser.add_argument("--json", action="store_true", help="print every checkpoint as JSON; only --yes frees any")


def run(args: argparse.Namespace) -> int:
    choices = (args.targets, args.finished, args.stopped, complain)
    shown = done = plan_cleaning(args.root, *choices)
    if not args.json:
        print("\n".join(_lines(shown)), flush=True)
    asks = shown.removable and not (args.yes or args.dry_run or args.json)
    if args.yes or (asks and Terminal().offer(f"Free {size_text(shown.bytes)}?")):
        done = clean(args.root, shown, *choices)
    left = len(shown.removable) - len(done.removable)
    if args.json:
        print(json.dumps(vars(done) | {"bytes": done.bytes}, default=lambda each: getattr(each, "__dict__", str(each))))
    elif shown.removable and done.is_done:
        print(f"Freed {size_text(done.bytes)}." + f" Left, since it is in use by now or stuck: {left:,}." * bool(left))
    elif shown.removable:
        print(f"Nothing was removed. --yes frees {size_text(shown.bytes)}.")
    return int(bool(left))


def _lines(cleaning: Cleaning) -> Iterator[str]:
    groups = itertools.groupby(cleaning.removable, lambda item: (item.job, item.reason))
    rows = [_cells(list(items)) for _, items in groups]
    yield aligned(("JOB", "CHECKPOINTS", "FREES", "NOTE"), rows, ["FREES"]) if rows else "Nothing to free."
    if cleaning.kept:
        yield "\nThese stay:"
    for reason, text in _STAYING.items():
        if items := [item for item in cleaning.kept if item.reason == reason]:
            count = plural(len(items), "compile cache" if reason == "compiled" else "checkpoint")
            yield f"  {count} ({size_text(sum(item.bytes for item in items))}) {text}"
    if rows:
        yield ""


def _cells(items: list[Item]) -> tuple[str, ...]:
    steps = [item.step for item in items if item.step is not None]
    size = size_text(sum(item.bytes for item in items))
    if items[0].reason == "unused":
        return "compile caches", "", size, _GOING["unused"]
    return items[0].job or "an export", step_list(steps) if steps else "unfinished", size, _GOING[items[0].reason]
