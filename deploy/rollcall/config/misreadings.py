"""Finds legal YAML that means something other than its writer did: LaTeX, thousands separators and cut prompts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from rollcall.config.document import Document, Marks
from rollcall.config.problem import Place, Problem
from rollcall.spec.latex import swallowed_latex

_ESCAPE = re.compile(r"\\(.)([A-Za-z]*)", re.DOTALL)
_NEVER_BEFORE_A_WORD = "abefvLNP"  # a bell, a backspace and the like, where `\n` and `\t` are often meant
_PROPERTIES = re.compile(r"([&!]\S*\s+)*")  # an anchor or a tag
_MARKER_AFTER_PROSE = re.compile(r"[ \t]+(###+)")
_MARKER_AFTER_A_PROMPT = re.compile(r"[ \t]+(###+)| (##|#[0-9]+)")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[0-9],[0-9]+")


def misreadings(document: Document) -> list[Problem]:
    """Finds values that YAML reads otherwise than the user meant."""
    text = document.text
    found: list[Problem] = []
    # Most files have none of the characters that these faults need, and are spared the walk.
    if "\\" in text:
        found += _latex(document)
    if re.search(r",(?<=[0-9],)[0-9]", text):  # a pattern that starts with a plain character is found much faster
        lists = [items for items in document.containers if type(items) is list and len(items) > 1]
        found += [each for items in lists if int in map(type, items) for each in _commas(document, items)]
    if ("###" in text or "system-prompt" in text) and re.search(r"#(?<=\s#)[#0-9]", text):
        found += _cut_prompts(document)
    return list(dict.fromkeys(found))  # what is merged or aliased is met once for each use


def _latex(document: Document) -> Iterator[Problem]:
    for container in document.containers:
        for key, marks in document.marks[id(container)].items():
            if marks[3].isprintable() or not (source := _source(document, marks)).startswith('"'):
                continue
            swallowed = swallowed_latex(marks[3])
            for escape in _ESCAPE.finditer(source):
                if escape[0] == swallowed or (escape[1] in _NEVER_BEFORE_A_WORD and escape[2]):
                    message = f"between double quotes, the `\\{escape[1]}` of `{escape[0]}` is a control character."
                    fix = f"Double each of LaTeX's backslashes, as in `\\{escape[0]}`, or use single quotes."
                    yield Problem(document.value_place(container, key), message, fix)
                    break


def _commas(document: Document, items: list[Any]) -> Iterator[Problem]:
    """Finds numbers that a comma has split: `[128,256]` is meant as two values, but `[1,024]` is not."""
    marks = document.marks[id(items)]
    runs: list[list[int]] = []  # of numbers that only a comma parts
    for index, item in enumerate(items):
        if index and type(item) in (int, float) and type(items[index - 1]) is int:
            end, start = marks[index - 1][2], marks[index][0]
            if (start.line, start.column) == (end.line, end.column + 1):
                runs[-1].append(index)
                continue
        runs.append([index])
    if len(runs) == len(items):
        return
    texts = [",".join(marks[index][3] for index in run) for run in runs]
    are_decimals = len(runs) > 1 and all(map(_DECIMAL_COMMA.fullmatch, texts)) and items != sorted(set(items))
    for run, text in zip(runs, texts, strict=True):
        if len(run) == 1:
            continue
        parts = [items[index] for index in run]
        meant: str | None
        if _GROUPED.fullmatch(text) and (
            ",0" in text
            or _is_power_of_two(float(text.replace(",", "")))
            or (len(runs) > 1 and not all(map(_is_power_of_two, parts)))
        ):
            meant = text.replace(",", "")
        elif are_decimals:
            meant = text.replace(",", ".")
        elif re.search(r"[0-9],0[0-9]{2}(,|$)", text):  # such as `[512,1,024]`
            meant = None
        else:
            continue
        start = marks[run[0]][0]
        place = Place(document.path, start.line + 1, start.column + 1, start.column + 1 + len(text))
        one = f"Write `{meant}` for one number" if meant else "Leave the commas out of a number"
        fix = f"{one}, or put a space after each comma that parts two."
        yield Problem(place, f"in a list, `{text}` is {len(run)} values.", fix, meant)


def _is_power_of_two(number: float) -> bool:
    return number >= 1 and number % 1 == 0 and int(number).bit_count() == 1


def _cut_prompts(document: Document) -> Iterator[Problem]:
    """Finds unquoted prompts that a marker such as `####` cuts short.

    An ordinary comment, with one `#`, is left alone.
    """
    axes = {id(each.get("system-prompt")) for each in document.containers if type(each) is dict}
    for container in document.containers:
        for key, marks in document.marks[id(container)].items():
            is_prompt = key == "system-prompt" or id(container) in axes
            if isinstance(container[key], dict | list) or not (is_prompt or " " in marks[3]):
                continue
            start, _, end, _ = marks
            rest = document.lines[end.line][end.column :] if end.line < len(document.lines) else ""
            if is_prompt and not rest.strip():  # a line that goes on with the prompt is indented as its part
                below = "".join(document.lines[end.line + 1 : end.line + 2])
                rest = below if below.startswith(" " * (start.column + (type(key) is str))) else ""
            found = (_MARKER_AFTER_A_PROMPT if is_prompt else _MARKER_AFTER_PROSE).match(rest)
            if found and not _source(document, marks).startswith(("'", '"', "|", ">")):
                message = f"this text ends before `{found[0].strip()}`, which starts a comment."
                fix = "Put single quotes around the whole text. If a comment is meant, start it with `# `."
                yield Problem(document.value_place(container, key), message, fix)


def _source(document: Document, marks: Marks) -> str:
    """Returns a scalar as it stands in the file."""
    _, start, end, _ = marks
    lines = document.lines[start.line : end.line + 1] or [""]
    lines[-1] = lines[-1][: end.column]
    source = "\n".join([lines[0][start.column :], *lines[1:]])
    return _PROPERTIES.sub("", source, count=1)
