"""Show a job's prompts, replies and rewards, while it runs too. By default: a few of its last step, best to worst."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator

from rollcall.api.following import find_job
from rollcall.api.samples import Row, Step, Wanted, conversation, read_samples
from rollcall.cli.targets import add_job, complain
from rollcall.wording import inert, one_line, plural, printable, without_middle

_SHOWN, _LONGEST_TEXT = 4, 1200
_CUT = "\n[{} more characters; --full shows them]\n"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("--step", default="last", help="a step from 1 on, a range as in 10-20, first, last or all")
    parser.add_argument("--eval", action="store_true", help="held-out samples; step 0 is before training")
    parser.add_argument("--min-reward", type=float, metavar="X", help="only those with at least this reward")
    parser.add_argument("--max-reward", type=float, metavar="X", help="only those with at most this reward")
    parser.add_argument("--failed", action="store_true", help="only those whose reward or environment failed")
    parser.add_argument("--truncated", action="store_true", help="only those that were cut at the length limit")
    parser.add_argument("--contains", metavar="TEXT", help="only those with this text in a prompt or a reply")
    order = parser.add_mutually_exclusive_group()
    order.add_argument("--best", action="store_true", help="the highest rewards, in place of an even spread")
    order.add_argument("--worst", action="store_true", help="the lowest rewards")
    parser.add_argument("-n", type=_count, help=f"so many of each step, or `all` (default: {_SHOWN}; with --json, all)")
    parser.add_argument("--full", action="store_true", help="do not shorten long texts")
    parser.add_argument("-f", "--follow", action="store_true", help="also show each new step, until the job has ended")
    parser.add_argument("--json", action="store_true", help="print each sample as a line of JSON")


def run(args: argparse.Namespace) -> int:
    ledger, job = find_job(args.root, args.targets, complain)
    wanted = Wanted(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Wanted)})
    for number, step in enumerate(read_samples(ledger, job, wanted, complain, args.follow)):
        rows = _picked(step.samples, args.n or (math.inf if args.json else _SHOWN), args.best, args.worst)
        if args.json:
            print("".join(f"{json.dumps(row)}\n" for row in rows), end="", flush=True)
            continue
        print("\n" * bool(number) + f"{job.id}, {_heading(step, args.eval, len(rows))}", flush=True)
        for row in rows:
            print("", *map(inert, _lines(row, args.eval, args.full)), sep="\n", flush=True)
    return 0


def _count(text: str) -> float:
    if text != "all" and not (text.isdecimal() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"`{text}` is neither a number from 1 on nor `all`")
    return math.inf if text == "all" else int(text)


def _picked(rows: list[Row], most: float, best: bool, worst: bool) -> list[Row]:
    """Picks the samples to show: the best, the worst, or a spread from best to worst.

    Where all are shown, they keep the file's order, which has each prompt's replies together.
    """
    count = int(min(most, len(rows)))
    if most == math.inf and not (best or worst):
        return rows
    sign = 1 if worst else -1
    ranked = sorted(rows, key=lambda row: (row["reward"] is None, sign * (row["reward"] or 0)))
    if best or worst:
        return ranked[:count]
    return [ranked[round(place * (len(rows) - 1) / max(count - 1, 1))] for place in range(count)]


def _heading(step: Step, held_out: bool, shown: int) -> str:
    scores = [reward for reward in step.rewards if reward is not None]
    text = f"{'evaluation at ' * held_out}step {step.number}: {plural(len(step.rewards), 'sample')}"
    if scores:
        text += f", mean reward {statistics.fmean(scores):.3f}"
        text += f" (from {min(scores):.3g} to {max(scores):.3g})" if len(scores) > 1 else ""
    if len(step.samples) < len(step.rewards):
        text += f"; {len(step.samples) or 'none'} {'match' if len(step.samples) > 1 else 'matches'}"
    return f"{text}.{f' Here are {shown}; `-n all` shows all.' if 1 < shown < len(step.samples) else ''}"


def _lines(row: Row, held_out: bool, full: bool) -> Iterator[str]:
    parts = row.get("reward_parts")
    figures = {"reward": row["reward"], **(parts if isinstance(parts, dict) else {})}
    figures |= {} if held_out else {"advantage": row.get("advantage")}
    facts = [f"{name} {value:.3g}" for name, value in figures.items() if isinstance(value, int | float)]
    facts += [plural(len(ids), "token")] if isinstance(ids := row.get("completion_ids"), list) else []
    facts += ["truncated"] * bool(row.get("truncated")) + ([f"of {row['source']}"] if row.get("source") else [])
    yield one_line(f"--- {', '.join(facts)}")
    texts = [
        *conversation(row),
        *((name, str(row[name])) for name in ("answer", "failure") if row.get(name) is not None),
    ]
    for role, text in texts:
        is_whole = full or len(text) <= _LONGEST_TEXT + 100  # the mark of a smaller cut would save nothing
        lines = (text if is_whole else without_middle(text, _LONGEST_TEXT, _CUT)).expandtabs(4).split("\n")
        yield f"{one_line(role) + ':':10} " + f"\n{'':11}".join(map(printable, lines))
