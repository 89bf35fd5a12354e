"""Appends to perf-changelog.yaml, leaving every byte of what is there."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Sequence

from rollcall.config.reader import read_document
from rollcall.config.scalars import plain_value
from rollcall.spec import UserError
from rollcall.spec.text import decode


def with_entry(path: str, content: bytes, keys: Sequence[str], description: Sequence[str], link: str) -> bytes:
    """`content` with one more entry, in the file's own encoding, line ends and indentation."""
    before = read_document(path, content)
    if before.problems or not isinstance(before.value, list | None):
        cause = (
            f"{before.problems[0].place}: {before.problems[0].message}" if before.problems else f"{path} is no list."
        )
        raise UserError(f"{cause} Fix that first; nothing was added.")
    encoding = _encoding_without_mark(content)
    text, plain = content.decode(encoding), decode(content)
    if not before.value:  # `[]` cannot be continued
        text = re.sub(r"(?m)^(\ufeff?)\[\s*\][ \t]*", r"\1", text)
    text = re.sub(r"(?m)^(\.\.\.|---)\s*\Z", "", text) if before.value else text

    outer = re.search(r"(?m)^( *)- ", plain)
    inner = re.search(r"config-keys: *\n( *)- ", plain)
    margin = outer[1] if outer else ""
    item = inner[1] if inner else f"{margin}    "
    lines = [f"{margin}- config-keys:", *(f"{item}- {_scalar(key)}" for key in keys)]
    lines += [f"{margin}  description:", *(f"{item}- {json.dumps(line, ensure_ascii=False)}" for line in description)]
    lines += [f"{margin}  pr-link: {_scalar(link)}", ""]
    newline = "\r\n" if "\r\n" in text else "\n"
    missing_newlines = 2 - text[len(text.rstrip()) :].count("\n") if text.strip("\ufeff\r\n ") else 0
    result = (text + newline * missing_newlines + newline.join(lines)).encode(encoding, "replace")

    entry = {"config-keys": list(keys), "description": list(description), "pr-link": link}
    if read_document(path, result).value != [*(before.value or ()), entry]:
        raise UserError(f"{path}: the entry cannot be appended to a list written this way. Add it by hand.")
    return result


def _encoding_without_mark(content: bytes) -> str:
    """Names a codec that keeps a byte-order mark as a character, and adds none."""
    encoding = json.detect_encoding(content).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-le" if content.startswith(codecs.BOM_UTF16_LE) else f"{encoding}-be"
    return encoding


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w.+*/-]*(://[\w.+/-]*)?", text) and plain_value(text) == text
    return text if is_plain else json.dumps(text, ensure_ascii=False)
