"""Reads the tool calls in a reply, with transformers' response parser."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollcall_runner.tasks.data.messages import Messages

Schemas = list[dict[str, Any]]  # the tools, as chat templates take them

_WHOLE = {"function": "{content}"}
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
# Few tokenizers bring a `response_template` yet. Each of these is the `tool_calls` field of one.
_HERMES = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": _WHOLE}
_QWEN_XML = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": _NAMED,
}
_MISTRAL = {"open": "[TOOL_CALLS]", "content": "json", "transform": _WHOLE}
_MISTRAL_ARGS = {
    "open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    "close_pattern": r"(?<=\})(?=\[TOOL_CALLS\])",
    "content": "json",
    "transform": _NAMED,
}
_LLAMA = {
    "open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)"\s*:)',
    "content": "json",
    "transform": _WHOLE,
}
_FIELDS: tuple[dict[str, Any], ...] = (_HERMES, _QWEN_XML, _MISTRAL, _MISTRAL_ARGS, _LLAMA)
_FORMATS = [{"start_anchor_pattern": r"\A", "fields": {"tool_calls": each | {"repeats": True}}} for each in _FIELDS]


class MalformedCall(Exception):
    """A reply opens a call that cannot be read. The text is for the model."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


class CallReader:
    def __init__(self, response_template: dict[str, Any], schemas: Schemas) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._template, self._schemas = load_response_template(response_template), schemas

    def calls(self, reply: str) -> list[Call]:
        from transformers.utils.chat_parsing import parse_response

        try:
            found = parse_response(reply, self._template, prefix="", tools=[*self._schemas]).get("tool_calls", [])
            return list(_calls_in(found))
        except (ValueError, KeyError, RecursionError) as error:
            raise MalformedCall(f"the call cannot be read ({error.__cause__ or error}).") from error


def reader_of(written: str, call: Call, own: dict[str, Any] | None, schemas: Schemas) -> CallReader | None:
    """Finds the format that reads `call` back from what the chat template has `written` for it."""
    for response_template in (own, *_FORMATS) if own else _FORMATS:
        try:
            if (reader := CallReader(response_template, schemas)).calls(written) == [call]:
                return reader
        except (MalformedCall, ValueError):
            continue
    return None


def with_calls_as_text(messages: Messages) -> Messages:
    """Writes calls into the content as Hermes does, for a template that has no place for them."""

    def plain(message: dict[str, Any]) -> dict[str, Any]:
        calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message["tool_calls"]]
        parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, parts))}

    return [plain(message) if message.get("tool_calls") else message for message in messages]


def _calls_in(found: Any) -> Iterator[Call]:
    if isinstance(found, list):
        for each in found:
            yield from _calls_in(each)
    elif isinstance(found, dict) and isinstance(found.get("function"), dict | list):
        yield from _calls_in(found["function"])
    else:
        call = found if isinstance(found, dict) else {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("it needs a name, and an object of arguments")
        yield Call(name, arguments)
