"""Renders messages with a chat template, and learns by trying it what it leaves out and how it marks a turn."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from rollcall_runner.tasks.data.messages import Messages

# Templates that ask for the date get this one, which is Llama 3's own fallback, so that a job is the same on any day.
_TODAY = datetime(2024, 7, 26)
_MARKER = "ROLLCALL{}MESSAGE"
_THINKING = re.compile(r"<think>\s*(?:</think>)?")
_TAG = re.compile(r"[<\[]\S+[>\]]")


class TemplateRefuses(Exception):
    """A template refuses some messages. The text gives the cause and its fix, but not their place."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = {"strftime_now": _TODAY.strftime, **variables, "chat_template": source}
        self._left_out = functools.cache(self._first_left_out)

    def prompt(self, messages: Messages) -> str:
        for message in messages:
            if mark := self._mark_in(message):
                raise TemplateRefuses(
                    f"the prompt holds `{mark}`, a mark of the chat template, which would wrap it a second time. Give "
                    "the bare text, or set `chat-template: none` if the prompts are ready as they are."
                )
        self._keeps_all(messages)
        return self._render(messages)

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

    def _render(self, messages: Messages) -> str:
        render = self._tokenizer.apply_chat_template
        try:
            return render(messages, add_generation_prompt=True, tokenize=False, **self._options)
        except Exception as error:  # a template is a program, and may raise anything
            fix = "Correct them, or name another template with `chat-template`."
            raise TemplateRefuses(f"the chat template refuses these messages ({error}). {fix}") from error


def _stand_ins(roles: tuple[str, ...]) -> Messages:
    return [{"role": role, "content": _MARKER.format(number)} for number, role in enumerate(roles)]
