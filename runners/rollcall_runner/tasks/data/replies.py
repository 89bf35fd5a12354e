"""Reads the replies that an `sft` job learns, from a row's answer or from its conversation."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from rollcall.spec import UserError
from rollcall_runner.tasks.data.messages import Messages, holds_messages, read_messages

_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")


def is_learned(message: dict[str, Any]) -> bool:
    """Says whether a message is trained on.

    In OpenAI's fine-tuning format, `weight: 0` marks a turn as only context.
    """
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def split_conversation(messages: Messages, place: str) -> tuple[Messages, Messages]:
    """Returns the prompt, and the turns from the first reply to the last. A greeting that answers nothing is prompt."""
    asked = next((number for number, each in enumerate(messages) if each["role"] == "user"), len(messages))
    first = next((number for number in range(asked, len(messages)) if is_learned(messages[number])), None)
    if first is None:
        raise UserError(f"{place}: no reply to learn follows a user's message. Add one, or remove the row.")
    return messages[:first], checked_turns(messages[:first], messages[first:], place)


def answer_turns(answer: Any, place: str) -> Messages:
    if isinstance(answer, str) and not holds_messages(answer):
        return [{"role": "assistant", "content": answer}]
    if not holds_messages(answer):
        shown = repr(answer) if len(repr(answer)) <= 40 else f"{repr(answer)[:40]}…"
        fix = "Write the whole reply as text, or name its column with `data.answer-key`."
        raise UserError(f"{place}: the answer, {shown}, is not text, so it is no reply to learn. {fix}")
    turns = read_messages(answer, place)
    if not is_learned(turns[0]):
        fix = "Move what comes before that reply into the prompt."
        raise UserError(f"{place}: the answer's messages do not begin with a reply to learn. {fix}")
    return turns


def checked_turns(prompt: Messages, turns: Messages, place: str) -> Messages:
    """Leaves out what follows the last reply, since nothing would be learned from it."""
    if any(one["role"] == other["role"] == "assistant" for one, other in pairwise([prompt[-1], *turns])):
        raise UserError(f"{place}: the assistant has two turns in a row. Join them into one.")
    if any(each.get("weight", 1) not in (0, 1) for each in turns if each["role"] == "assistant"):
        raise UserError(f"{place}: a message's `weight` is neither 0 nor 1. A reply is learned, or it is not.")
    if any(not (each["content"].strip() or each.get("tool_calls")) for each in filter(is_learned, turns)):
        raise UserError(f"{place}: a reply to learn is empty. Fill it in, or remove the row.")
    last = max(number for number, each in enumerate(turns) if is_learned(each))
    return [_with_thinking(each) if is_learned(each) else each for each in turns[: last + 1]]


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """Puts the thinking into the text, since most templates would pass over its key without a word."""
    thoughts = (message[key].strip() for key in _THINKING_KEYS if isinstance(message.get(key), str))
    rest = {key: value for key, value in message.items() if key not in _THINKING_KEYS}
    if (thought := next(filter(None, thoughts), None)) and "</think>" not in rest["content"]:
        rest["content"] = f"<think>\n{thought}\n</think>\n\n{rest['content']}"
    return rest
