"""Show a task's rendered prompts, and what its rewards give the right answer, an empty reply and a wrong one.

Of an `sft` job it shows the replies, with `+` before what is learned.
It loads the tokenizer and runs your rewards here, but loads no model and queues nothing.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

from rollcall.api.dialogue import Blocked
from rollcall.api.trying import try_tasks
from rollcall.cli.selection import add_selection_options, selection_from
from rollcall.cli.terminal import Terminal
from rollcall.spec import UserError
from rollcall.spec.trial import TriedSource, Verdicts
from rollcall.sweep.job import Job
from rollcall.wording import plural, printable, without_middle

_FEWEST_JUDGED, _MOST_ROWS = 4, 1000
_LONGEST_PROMPT, _LONGEST_REPLY = 4000, 60  # characters that are shown


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection_options(parser)
    parser.add_argument("--rows", type=int, default=1, metavar="N", help="rows to show of each source (default: 1)")
    parser.add_argument("--reply", action="append", default=[], metavar="TEXT", help="score this for the first row too")
    parser.add_argument("--offline", action="store_true", help="use only what the Hugging Face cache has")
    parser.add_argument("--json", action="store_true", help="print everything whole, as JSON")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.rows <= _MOST_ROWS:
        raise UserError(f"--rows {args.rows}: give a number from 1 to {_MOST_ROWS}.")
    judged, terminal = max(args.rows, _FEWEST_JUDGED), Terminal()
    try:
        tasks = try_tasks(args.root, selection_from(args), judged, args.reply, args.offline, terminal)
    except Blocked:
        return 1
    if args.json:
        print(json.dumps([task for _, task in tasks], indent=2))
    for jobs, task in () if args.json else tasks:
        lines = [_heading(jobs), *(line for source in task["sources"] for line in _source_lines(source, args.rows))]
        lines += ["", *(f"note: {note}" for note in task["notes"])]
        terminal.tell("\n".join(map(printable, lines)))
        for error in task["errors"]:
            terminal.warn(f"rollcall: {printable(error)}")
    return int(any(task["errors"] for _, task in tasks))


def _heading(jobs: list[Job]) -> str:
    shared = [f"{key}={text}" for key, text in jobs[0].distinction.items() if _is_shared(key, text, jobs)]
    keys = ", ".join(dict.fromkeys(job.spec.key for job in jobs))
    return " ".join([keys, *["sft"] * (jobs[0].spec.scenario == "sft"), *shared, f"({plural(len(jobs), 'job')})"])


def _is_shared(key: str, text: str, jobs: list[Job]) -> bool:
    return all(job.distinction.get(key) == text for job in jobs)


def _source_lines(source: TriedSource, rows: int) -> Iterator[str]:
    fewest, median, most = source["tokens"]
    yield ""
    yield f"  {source['title']}: {plural(source['count'], 'row')} of {fewest} to {most} tokens, median {median}"
    if source["response_tokens"]:
        fewest, median, most = source["response_tokens"]
        yield f"  then {fewest} to {most} tokens after the prompt, median {median}"
    for row in source["rows"][:rows]:
        yield f"  {row['place']}, {plural(row['tokens'], 'token')}:"
        yield from (f"    | {line}" for line in without_middle(row["prompt"], _LONGEST_PROMPT).split("\n"))
        for each in row["response"]:
            yield f"    {'learned' if each['is_learned'] else 'not learned'}, {plural(each['tokens'], 'token')}:"
            mark = "+" if each["is_learned"] else "|"
            yield from (f"    {mark} {line}" for line in without_middle(each["text"], _LONGEST_PROMPT).split("\n"))
        if row["replies"]:
            yield f"    scored by {' + '.join(source['rewards'])}:"
        yield from map(_reply_line, row["replies"])


def _reply_line(verdicts: Verdicts) -> str:
    score = "failed" if verdicts["score"] is None else f"{verdicts['score']:.3g}"
    parts = ", ".join(f"{name} {value:.3g}" for name, value in verdicts["parts"].items())
    reply = without_middle(verdicts["reply"], _LONGEST_REPLY).replace("\n", "⏎")
    return f"      {verdicts['kind']:<6}{score:>7}  {reply}{f'  ({parts})' if parts else ''}".rstrip()
