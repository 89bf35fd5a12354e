"""A benchmark's server command has one argument a line."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rollcall.checks.context import Context
from rollcall.config.problem import WARNING, Problem

if TYPE_CHECKING:
    from rollcall.checks.shell import Command, Script, Word

SEVERITY = WARNING
WHY = "With one argument a line, a diff shows which one changed."


def check(context: Context) -> Iterator[Problem]:
    for script in context.scripts("benchmarks", lambda _, text: re.search(r"vllm\s+serve|sglang\.launch_server", text)):
        for command in script.commands:
            server = command.find("(.*/)?vllm", "serve") or command.find(r"sglang\.launch_server")
            if server and (problem := _crowded(context, script, command, server)):
                yield problem


def _crowded(context: Context, script: Script, command: Command, server: Word) -> Problem | None:
    """Reports one problem for a command, on the first of its lines with several flags."""
    flags: dict[int, list[Word]] = {}
    for word in command.words:
        if word.start > server.start and re.match("--?[A-Za-z]", word.text):
            flags.setdefault(script.place(word).line, []).append(word)
    crowded = [words for words in flags.values() if len(words) > 1]
    if not crowded:
        return None
    places = [script.place(word) for word in crowded[0][1:]]
    line = context.lines(script.path)[places[0].line - 1]
    indent = line[: len(line) - len(line.lstrip())] + ("" if line.lstrip().startswith("-") else "    ")
    in_array = len(command.nodes) == 1 and command.variable
    cuts = [place.column - 1 for place in places]
    pieces = [line[start:end].rstrip() for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    split = ("\n" if in_array else " \\\n").join([pieces[0], *(indent + piece for piece in pieces[1:])])
    more = f", as do {len(crowded) - 1} more of the command" if len(crowded) > 1 else ""
    place = dataclasses.replace(places[0], column=1, end_column=len(line) + 1)
    return Problem(
        place, f"this line has {len(crowded[0])} server arguments{more}.", "Give each a line of its own.", split
    )
