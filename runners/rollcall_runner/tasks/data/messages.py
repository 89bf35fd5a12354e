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
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "function": "tool"}  # ShareGPT's, and OpenAI's former one
_LOOKS_LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(?=["'])(?=.*?["'](?:role|from)["']\s*:)(?=.*?["'](?:content|value)["']\s*:)(?=.*\}\s*\]\s*$)""",
    re.DOTALL,
)
_TEXT_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(\}\s+\{)|\barray(?=\()|,\s*dtype=\w+""")
_FORM = 'a prompt is text, or a list of {"role": ..., "content": ...} messages of text.'
_CALL_FORM = 'Write it as {"function": {"name": "search", "arguments": {"query": "bolts"}}}.'
_READ_KEYS = ("from", "value", "tool_calls", "function_call")


def holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_LOOKS_LIKE_MESSAGES.match(cell))
    return isinstance(cell, list) and all(isinstance(each, dict) and {"role", "from"} & each.keys() for each in cell)


def read_messages(prompt: Any, place: str) -> Messages:
    if isinstance(prompt, str):
        if not holds_messages(prompt):
            return [{"role": "user", "content": prompt}]
        prompt = _parsed(prompt, place)
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise UserError(f"{place}: {_FORM}")
    return [_message(each, place) for each in prompt]


def as_messages(prompt: Any, place: str) -> Messages:
    """Reads a prompt that a model can go on from."""
    messages = read_messages(prompt, place)
    if messages[-1]["role"] == "assistant" and not any(each["role"] != "assistant" for each in messages):
        raise UserError(f"{place}: the prompt is only the assistant's reply. Put the user's message before it.")
    if messages[-1].get("tool_calls"):
        raise UserError(f"{place}: the prompt ends with a tool call. Add its result as a `tool` message, or drop it.")
    return messages


def prefill_of(messages: Messages) -> str:
    """Returns the start of the reply, where the prompt ends with one."""
    return messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""


def refuse_given_answer(messages: Messages, answers: list[str], place: str) -> None:
    """Refuses a prompt whose prefilled reply gives the answer, as data for supervised training does."""
    start = prefill_of(messages).strip()
    for answer in map(re.escape, answers if start else ()):
        marked = rf"\\boxed\{{{answer}\}}|<answer>\s*{answer}\s*</answer>|(?:\A|####|answer is|answer:)\s*{answer}\.?\Z"
        if re.search(marked, start, re.IGNORECASE):
            cause = "the prompt ends with the assistant's reply, which gives the answer that the model should write."
            raise UserError(f"{place}: {cause} Drop that message, or keep only its start.")


def as_tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _parsed(cell: str, place: str) -> Any:
    """Parses a CSV cell's messages: as JSON or, where pandas wrote them, as Python or as NumPy prints an array."""
    for parse in (json.loads, _python_literal):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UserError(f"{place}: the prompt looks like a list of messages, but is no JSON. Write it with json.dumps.")


def _python_literal(cell: str) -> Any:
    """Parses a cell that holds a Python literal. Only what JSON can hold is kept, so sets and bytes are refused."""
    literal = _TEXT_OR_GAP.sub(lambda found: found[1] or ("}, {" if found[2] else ""), cell)
    return json.loads(json.dumps(ast.literal_eval(literal)))


def _message(given: dict[str, Any], place: str) -> dict[str, Any]:
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if not isinstance(role, str):
        raise UserError(f"{place}: {_FORM}")
    plain = unicodedata.normalize("NFKC", role).strip().lower()
    if (plain := _OTHER_NAMES.get(plain, plain)) not in _ROLES:
        raise UserError(f"{place}: a message has the role `{role}`. Use `system`, `user`, `assistant` or `tool`.")
    calls = _tool_calls(given.get("tool_calls") or given.get("function_call") or [], place)
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    elif content is None and calls:
        content = ""  # many templates add it to other text
    elif plain in ("tool", "ipython") and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise UserError(f"{place}: {_FORM}")
    rest = {key: value for key, value in _filled(given).items() if key not in _READ_KEYS}
    return rest | {"role": plain, "content": content} | ({"tool_calls": calls} if calls else {})


def _tool_calls(given: Any, place: str) -> list[dict[str, Any]]:
    """Gives calls the form that chat templates expect, in which the arguments are an object and not OpenAI's text."""
    given, calls = _loaded(given), []
    for call in map(_loaded, given if isinstance(given, list) else [given]):
        function = _loaded(call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(f"{place}: a tool call names no function. {_CALL_FORM}")
        arguments = _loaded(_filled(function.get("arguments") or {}))
        if not isinstance(arguments, dict):
            raise UserError(f"{place}: the arguments of the call to `{function['name']}` are no object. {_CALL_FORM}")
        calls.append(({"id": call["id"]} if call.get("id") else {}) | as_tool_call(function["name"], arguments))
    return calls


def _loaded(value: Any) -> Any:
    """Parses JSON text, as which tables often keep what varies in shape."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _filled(value: Any) -> Any:
    """Drops null keys. Parquet gives each object the keys of all the others, and a template would show them."""
    if isinstance(value, dict):
        return {key: _filled(item) for key, item in value.items() if item is not None}
    return list(map(_filled, value)) if isinstance(value, list) else value
