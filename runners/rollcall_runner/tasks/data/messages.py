"""Reads a prompt as chat messages, however its file spells them."""

from __future__ import annotations

import ast
import json
import re
import unicodedata
from typing import Any

from rollcall.spec import UserError

Messages = list[dict[str, Any]]

# Many chat templates skip a message of any other role without a word.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_LOOKS_LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(?=["'])(?=.*?["'](?:role|from)["']\s*:)(?=.*?["'](?:content|value)["']\s*:)(?=.*\}\s*\]\s*$)""",
    re.DOTALL,
)
_TEXT_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+\{""")
_FORM = 'a prompt is text, or a list of {"role": ..., "content": ...} messages of text.'


def as_messages(prompt: Any, place: str) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        if not _LOOKS_LIKE_MESSAGES.match(prompt):
            return [{"role": "user", "content": prompt}]
        prompt = _parsed(prompt, place)
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise UserError(f"{place}: {_FORM}")
    messages = [_message(each, place) for each in prompt]
    if messages[-1]["role"] == "assistant":
        raise UserError(f"{place}: the prompt ends with the assistant's reply, which the model should write. Drop it.")
    return messages


def _parsed(cell: str, place: str) -> Any:
    """Parses a CSV cell's messages: as JSON or, where pandas wrote them, as Python or as NumPy prints an array."""
    for parse in (json.loads, _python_literal):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UserError(f"{place}: the prompt looks like a list of messages, but is no JSON. Write it with json.dumps.")


def _python_literal(cell: str) -> Any:
    return ast.literal_eval(_TEXT_OR_GAP.sub(lambda found: found[1] or "}, {", cell))


def _message(given: dict[str, Any], place: str) -> dict[str, Any]:
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UserError(f"{place}: {_FORM}")
    plain = unicodedata.normalize("NFKC", role).strip().lower()
    if (plain := _SHAREGPT_ROLES.get(plain, plain)) not in _ROLES:
        raise UserError(f"{place}: a message has the role `{role}`. Use `system`, `user`, `assistant` or `tool`.")
    # Parquet gives each message the keys of all the others, and a template may only ask whether a key is there.
    rest = {key: value for key, value in given.items() if key not in ("from", "value") and value is not None}
    return rest | {"role": plain, "content": content}
