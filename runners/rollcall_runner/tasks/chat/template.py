"""Renders messages with a chat template, and learns by trying it what it leaves out and how it marks a turn."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from rollcall_runner.tasks.chat.calls import Call, CallReader, Schemas, reader_of, with_calls_as_text
from rollcall_runner.tasks.chat.thinking import after_opening, fault_in_thinking
from rollcall_runner.tasks.data.messages import Messages, as_tool_call, prefill_of

# Templates that ask for the date get this one, which is Llama 3's own fallback, so that a job is the same on any day.
_TODAY = datetime(2024, 7, 26)
_MARKER = "ROLLCALL{}MESSAGE"
_THINKING = re.compile(r"<think>\s*(?:</think>)?")
_TAG = re.compile(r"[<\[]\S+[>\]]")
_CALL = Call("rollcall_probe", {"text": "ROLLCALL ARGUMENT"})
_RESULT = {"role": "tool", "tool_call_id": "call00000", "name": _CALL.name, "content": _MARKER.format(2)}
_OTHER_TEMPLATE = "Name one that knows tools with `chat-template`, as examples/warehouse/template.jinja does."


class TemplateRefuses(Exception):
    """A template refuses some messages. The text gives the cause and its fix, but not their place."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any], tools: Schemas | None = None) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._options = {"strftime_now": _TODAY.strftime, **variables, "chat_template": source}
        self.inputs = [source, dict(variables), tools]  # what a rendered prompt depends on, beside the tokenizer
        self._left_out = functools.cache(self._first_left_out)

    def prompt(self, messages: Messages) -> str:
        for message in messages:
            if mark := self._mark_in(message):
                raise TemplateRefuses(
                    f"the prompt holds `{mark}`, a mark of the chat template, which would wrap it a second time. Give "
                    "the bare text, or set `chat-template: none` if the prompts are ready as they are."
                )
        prefill = prefill_of(messages)
        history = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        self._keeps_all(history)
        if any(message.get("tool_calls") for message in history) and not self._shows_calls:
            history = with_calls_as_text(history)
        # With `continue_final_message`, many templates would open the reply otherwise than the model's own.
        rendered = self._render(history)
        if prefill.lstrip().startswith("<think>") and rendered.rstrip().endswith("<think>"):
            rendered = rendered.rstrip().removesuffix("<think>")
        return rendered + prefill

    def reply(self, message: dict[str, Any], before: str) -> str:
        """Returns an assistant's message as the model would write it after `before`, without the end of its turn."""
        if mark := self._mark_in(message):
            raise TemplateRefuses(f"the reply holds `{mark}`, a mark of the chat template. Give the bare text.")
        if fault := fault_in_thinking(message["content"], before):
            raise TemplateRefuses(fault)
        if message.get("tool_calls") and not self._shows_calls:
            (message,) = with_calls_as_text([message])
        (opening, closing), turn = self._around_reply, self._as_last_turn(message)
        is_whole = all(part.strip() in turn for part in re.split("</?think>", message["content"]))
        if is_whole and turn.startswith(opening) and turn.endswith(closing):
            return after_opening(turn.removeprefix(opening).removesuffix(closing), before)
        if message.get("tool_calls"):
            cause = "the chat template writes this tool call otherwise than a reply that the model could give."
            raise TemplateRefuses(f"{cause} Write the call into the message's text, in the model's own format.")
        # Some templates drop a turn's thinking, or open a past turn otherwise than a new one.
        return after_opening(message["content"], before)

    @functools.cached_property
    def _around_reply(self) -> tuple[str, str]:
        """Returns the text between a user's words and the model's first token, and the text after a last reply."""
        opening = self._render(_stand_ins(("user",))).partition(_MARKER.format(0))[2]
        return opening, self._as_last_turn(_stand_ins(("user", "assistant"))[1]).partition(_MARKER.format(1))[2]

    def _as_last_turn(self, message: dict[str, Any]) -> str:
        rendered = self._render([*_stand_ins(("user",)), message], add_generation_prompt=False)
        return rendered.partition(_MARKER.format(0))[2]

    @functools.cached_property
    def end_of_call(self) -> str:
        """Returns the text between a reply and a tool's result."""
        try:
            return self.after_reply([_RESULT]).partition(_RESULT["content"])[0]
        except TemplateRefuses:
            return ""

    def call_reader(self) -> CallReader:
        """Learns how the model writes a call, from the way in which the template writes one."""
        tools, question = self._tools or [], _stand_ins(("user",))
        described = self._render(question)
        if described == self._render(question, tools=None):
            raise TemplateRefuses(f"the chat template never tells the model of its tools. {_OTHER_TEMPLATE}")
        if self._shows_calls:
            written = self._written_call(described)
        else:  # such a template tells the model the format in words
            written = with_calls_as_text([_calling()])[0]["content"] if "<tool_call>" in described else ""
        own = getattr(self._tokenizer, "response_template", None)
        if not (reader := reader_of(written, _CALL, own, tools)):
            raise TemplateRefuses(
                f"the chat template writes a tool call as {written[:200]!r}, which no known format reads. Give the "
                "tokenizer a `response_template`, or name another template with `chat-template`."
            )
        if _RESULT["content"] not in self.after_reply([_RESULT]):
            raise TemplateRefuses(f"the chat template leaves out a tool's result. {_OTHER_TEMPLATE}")
        return reader

    def _written_call(self, prompt: str) -> str:
        """Returns the reply that the template makes of a call, as the model would write it after `prompt`."""
        whole = self._render([*_stand_ins(("user",)), _calling(), _RESULT])
        opening, rest = (_THINKING.sub("", text.partition(_MARKER.format(0))[2]) for text in (prompt, whole))
        start, argument, end = rest.removeprefix(opening.rstrip()).partition(_CALL.arguments["text"])
        closer = re.search(r"<[^<>]+>|\S+", self.end_of_turn)
        return start + argument + end.partition(closer[0] if closer else _RESULT["content"])[0]

    @functools.cached_property
    def _shows_calls(self) -> bool:
        try:
            return _CALL.arguments["text"] in self._render([*_stand_ins(("user",)), _calling(), _RESULT])
        except TemplateRefuses:  # the real messages may have what it asks for, and will be refused if not
            return True

    def after_reply(self, messages: Messages) -> str:
        """Returns the text that closes a reply, holds `messages`, and opens the next reply.

        The template gets a stand-in history, since many rewrite earlier turns, such as by dropping the reasoning.
        """
        history = [*_stand_ins(("user", "assistant")), *messages]
        self._keeps_all(history)
        return self._render(history).partition(_MARKER.format(1))[2]

    @functools.cached_property
    def end_of_turn(self) -> str:
        """Returns the text between a reply and the user's next words."""
        try:
            rendered = self._render(_stand_ins(("user", "assistant", "user")))
        except TemplateRefuses:  # it takes only one turn
            return ""
        return rendered.partition(_MARKER.format(1))[2].partition(_MARKER.format(2))[0]

    @functools.cached_property
    def _scaffolding(self) -> tuple[list[str], str]:
        """Returns the tokens that the template puts around a user's message, and the text that it ends with."""
        try:
            rendered = _THINKING.sub("", self._render(_stand_ins(("user",))))
        except TemplateRefuses:
            return [], ""
        tags = [token for token in self._tokenizer.get_added_vocab() if _TAG.fullmatch(token) and token in rendered]
        marks = [tag for tag in tags if not re.search("think|tool|answer", tag)]  # prompts do speak of these
        return marks, rendered.partition(_MARKER.format(0))[2].strip()

    def _mark_in(self, message: dict[str, Any]) -> str | None:
        (marks, ending), content = self._scaffolding, message["content"]
        if message["role"] == "user" and len(ending) > 2 and content.rstrip().endswith(ending):
            return ending.splitlines()[-1]
        return next((mark for mark in marks if mark in content), None)

    def _keeps_all(self, messages: Messages) -> None:
        if role := self._left_out(tuple(message["role"] for message in messages)):
            raise TemplateRefuses(
                f"the chat template leaves out the `{role}` message, so the model would never read it. Put its text "
                "into the user's message, or name a template that has a place for it with `chat-template`."
            )

    def _first_left_out(self, roles: tuple[str, ...]) -> str | None:
        try:
            rendered = self._render(_stand_ins(roles))
        except TemplateRefuses:  # the real messages may have what it asks for, and will be refused if not
            return None
        return next((role for number, role in enumerate(roles) if _MARKER.format(number) not in rendered), None)

    def _render(self, messages: Messages, **changes: Any) -> str:
        options = {"tools": self._tools, "add_generation_prompt": True, **self._options, **changes}
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            fix = "Correct them, or name another template with `chat-template`."
            raise TemplateRefuses(f"the chat template refuses these messages ({error}). {fix}") from error


def _stand_ins(roles: tuple[str, ...]) -> Messages:
    return [{"role": role, "content": _MARKER.format(number)} for number, role in enumerate(roles)]


def _calling() -> dict[str, Any]:
    call = as_tool_call(_CALL.name, _CALL.arguments) | {"id": _RESULT["tool_call_id"]}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
