"""Names the causes of files that YAML cannot parse."""

from __future__ import annotations

import re
from collections.abc import Iterator

import yaml

from rollcall.config.document import Document
from rollcall.config.problem import Place, Problem

MAX_DEPTH = 32
TOO_DEEP = f"nesting is deeper than the limit of {MAX_DEPTH} levels.", "Flatten it."

_CONFLICT = re.compile(r"(<{7}|>{7})( .*)?$")
_UNREADABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffd-\uffff]")
_FIXES = {
    "mapping values are not allowed": "Align this key with its neighbours, end the key above with `:`, or quote a "
    "value that holds `: `.",
    "could not find expected ':'": "Write `key: value`, with a space after the colon.",
    "did not find expected ',' or": "Close the bracket, and put a comma between its items.",
    "unexpected end of stream": "Close the quote.",
    "cannot start any token": "Quote a value that starts with `@`, `%` or a backquote.",
    "alphabetic or numeric character": "Quote a value that starts with `*` or `&`.",
    "unknown escape character": "Use single quotes around a value with backslashes.",
    "expected hexdecimal number": "Use single quotes around a value with backslashes.",
    "invalid Unicode character escape": "Write the character itself, or both halves of its surrogate pair.",
}


def conflict_markers(document: Document) -> list[Problem]:
    """Returns one problem for each conflict, at its first marker."""
    if "<<<<<<<" not in document.text and ">>>>>>>" not in document.text and "\n=======" not in document.text:
        return []
    problems, inside = [], False
    for number, line in enumerate(document.lines, 1):
        if not _CONFLICT.match(line) and line.rstrip() != "=======":
            continue
        if not inside:
            fix = "Keep one side, and remove the `<<<<<<<`, `=======` and `>>>>>>>` lines."
            problems.append(Problem(Place(document.path, number, 1, 8), "unresolved merge-conflict marker.", fix))
        inside = not line.startswith(">")
    return problems


def undecodable(document: Document) -> list[Problem]:
    found = _UNREADABLE.search(document.text)
    if not found:
        return []
    before = document.text[: found.start()]
    column = len(before) - before.rfind("\n")
    place = Place(document.path, before.count("\n") + 1, column, column + 1)
    if found[0] == "\ufffd":
        return [Problem(place, "this character's encoding is neither UTF-8 nor UTF-16.", "Save the file as UTF-8.")]
    return [Problem(place, f"control character U+{ord(found[0]):04X} is not allowed in YAML.", "Remove it.")]


def explain_syntax_error(document: Document, error: yaml.YAMLError) -> list[Problem]:
    if indentation := list(_odd_indentation(document)):
        return indentation
    cause = getattr(error, "problem", None) or str(error)
    mark, start = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    # An open bracket or quote, or a key without a colon, is noticed lines after it.
    if start and re.search("flow (mapping|sequence)|quoted scalar|simple key", getattr(error, "context", "")):
        mark = start
    place = Place(document.path, mark.line + 1, mark.column + 1) if mark else Place(document.path)
    if place.line > len(document.lines):  # libyaml puts the end of the file on a line of its own
        place = Place(document.path, len(document.lines), len(document.lines[-1]) + 1)
    if "nesting depth" in cause:  # libyaml's own limit, which a long run of brackets meets before ours
        return [Problem(place, *TOO_DEEP)]
    if odd := _odd_character(document, place.line):
        return [odd]
    fix = next((fix for words, fix in _FIXES.items() if words in cause), "Check the indentation and quotes here.")
    return [Problem(place, f"invalid YAML: {cause}.", fix)]


def _odd_indentation(document: Document) -> Iterator[Problem]:
    """Returns one problem for each run of lines that are indented with something other than spaces."""
    previous = -1
    for number, line in enumerate(document.lines, 1):
        indent = line[: len(line) - len(line.lstrip())]
        if not indent.strip(" "):
            continue
        if number > previous + 1:
            name = "a tab" if "\t" in indent else "a non-breaking space"
            place = Place(document.path, number, 1, len(indent) + 1)
            spaces = " " * len(indent.expandtabs(2))
            yield Problem(place, f"{name} is used for indentation, which YAML forbids.", "Indent with spaces.", spaces)
        previous = number


def _odd_character(document: Document, near_line: int) -> Problem | None:
    """Finds what pasting from a chat or a web page leaves behind. The parser may stumble a line after it."""
    for number, line in enumerate(document.lines[:near_line], 1):
        if line.startswith("```"):
            return Problem(
                Place(document.path, number, 1, 4), "a Markdown fence is in the file.", "Remove both fences."
            )
        if number >= near_line - 1 and (found := re.match(r"[^#:]*(:\xa0|\uff1a ?)", line)):
            place = Place(document.path, number, found.start(1) + 1, found.end(1) + 1)
            name = "a non-breaking space" if "\xa0" in found[1] else "a full-width colon"
            return Problem(place, f"{name} follows this key.", "Write a plain colon and a plain space.", ": ")
    return None
