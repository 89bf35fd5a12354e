"""Appends to perf-changelog.yaml, leaving what is there as it is written."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from rollcall.config.changelog import ChangelogEntry, changelog_problems, difference
from rollcall.config.document import Document
from rollcall.config.reader import read_document
from rollcall.config.scalars import plain_value
from rollcall.spec import UserError
from rollcall.spec.text import decode, encoding_of

# A side ends at the next marker. Those of a conflict within the ancestor are longer than seven characters.
_SIDE = r"(?:(?![<|=>]{7}(?![<|=>])).*\n)*"
# The part after `|||||||` is the common ancestor, which git shows under `merge.conflictStyle=diff3`.
_CONFLICT = re.compile(
    rf"(?m)^<{{7}}(?!<).*\n(?P<ours>{_SIDE})(?:\|{{7}}(?!\|).*\n{_SIDE})?={{7}}\r?\n(?P<theirs>{_SIDE})>{{7}}.*\n?"
)


def with_entry(
    path: str, content: bytes, keys: Sequence[str], description: Sequence[str], link: str, mark: str
) -> bytes:
    """Returns `content` with one more entry, which git's `union` merge keeps whole.

    git shares between two sides their equal first and last lines, and any four equal lines in a row. So an entry has
    three lines, and its own `mark` on the outer two. The link, which is edited later, touches no other entry.
    """
    lines = [
        f"- config-keys: [{', '.join(map(_scalar, keys))}]  # {mark}",
        f"  pr-link: {_scalar(link)}",
        f"  description: {json.dumps(list(description), ensure_ascii=False)}  # {mark}",
    ]
    entry = {"config-keys": list(keys), "description": list(description), "pr-link": link}
    return _appended(path, content, "\n".join(lines), [entry])


def with_copies(path: str, content: bytes, source: Document, entries: Sequence[ChangelogEntry]) -> bytes:
    """Returns `content` with these entries of `source`, as they are written there."""
    marks = source.marks[id(source.value)] if entries else {}
    starts = [*(_first_line(source, item[0].line) for item in marks.values()), None]
    blocks = ["\n".join(source.lines[starts[entry.index] : starts[entry.index + 1]]) for entry in entries]
    text = "\n\n".join(textwrap.dedent(block).rstrip() for block in blocks)
    return _appended(path, content, text, [entry.value for entry in entries]) if entries else content


def with_both_sides(path: str, content: bytes) -> tuple[bytes, int]:
    """Resolves a merge's conflicts to our side, and the entries that only theirs has. Also counts those."""
    encoding = encoding_of(content)
    text = content.decode(encoding, "surrogateescape")
    sides = (_CONFLICT.sub(rf"\g<{side}>", text).encode(encoding, "surrogateescape") for side in ("ours", "theirs"))
    content, other = sides
    ours, theirs = _readable(path, content), _readable(path, other)
    _, missing = difference(ours.value or [], theirs.value or [])
    return with_copies(path, _with_links(ours, theirs, content), theirs, missing), len(missing)


def _with_links(ours: Document, theirs: Document, content: bytes) -> bytes:
    """Takes the links that their side has filled in."""
    encoding = encoding_of(content)
    lines = content.decode(encoding).split("\n")
    for own, other in zip(ours.value or (), theirs.value or (), strict=False):
        if isinstance(other, dict) and isinstance(other.get("pr-link"), str) and own == other | {"pr-link": "TBD"}:
            number, link = ours.value_place(own, "pr-link").line - 1, other["pr-link"]
            lines[number] = re.sub(r"""(?<=pr-link:) *["']?TBD["']?""", "\0", lines[number], count=1)
            lines[number] = lines[number].replace("\0", f" {_scalar(link)}")
    return "\n".join(lines).encode(encoding)


def _first_line(document: Document, line: int) -> int:
    return line - 1 if line and document.lines[line - 1].strip() == "-" else line


def _readable(path: str, content: bytes) -> Document:
    document = read_document(path, content)
    if problems := changelog_problems(document):
        raise UserError(f"{problems[0].place}: {problems[0].message} {problems[0].fix} Nothing was written.")
    if not isinstance(document.value, list | None):
        raise UserError(f"{path} is no list. Start each entry with `- `. Nothing was written.")
    return document


def _appended(path: str, content: bytes, block: str, values: list[Any]) -> bytes:
    """Appends in the file's own encoding, line ends and indentation."""
    before = _readable(path, content)
    encoding = encoding_of(content)
    text = content.decode(encoding)
    if not before.value:  # `[]` cannot be continued
        text = re.sub(r"(?m)^\[\s*\][ \t]*", "", text)
    text = re.sub(r"(?m)^(\.\.\.|---)\s*\Z", "", text) if before.value else text

    outer = re.search(r"(?m)^( *)-\s", decode(content))
    newline = "\r\n" if "\r\n" in text else "\n"
    block = textwrap.indent(f"{block}\n", outer[1] if outer else "").replace("\n", newline)
    missing_newlines = 2 - text[len(text.rstrip()) :].count("\n") if text.strip("\r\n ") else 0
    result = (text + newline * missing_newlines + block).encode(encoding, "replace")
    if read_document(path, result).value != [*(before.value or ()), *values]:
        raise UserError(f"{path}: the entry cannot be appended to a list written this way. Add it by hand.")
    return result


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w.+*/-]*(://[\w.+/-]*)?", text) and plain_value(text) == text
    return text if is_plain else json.dumps(text, ensure_ascii=False)
