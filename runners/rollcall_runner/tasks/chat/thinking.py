"""Fits a written reply's thinking to what its prompt has already opened or closed."""

from __future__ import annotations

import re

_OPENING = re.compile(r"\A\s*(?:<think>\n?)?")
_EMPTY = re.compile(r"\A\s*(?:<think>)?\s*</think>\s*")


def fault_in_thinking(reply: str, before: str) -> str | None:
    if reply.lstrip().startswith("<think>") and "</think>" not in reply:
        return "the reply opens `<think>` and never closes it, so it was probably cut. Complete it, or remove the row."
    if before.rstrip().endswith("</think>") and "</think>" in _EMPTY.sub("", reply):
        return (
            "the reply thinks, but the prompt has already closed the thinking. Remove the row's thinking, or turn "
            "thinking on in `chat-template-kwargs`."
        )
    return None


def after_opening(reply: str, before: str) -> str:
    """Returns what is left for the model to write. Thinking that the prompt opens is closed, even if it is empty."""
    if before.rstrip().endswith("</think>"):
        return _EMPTY.sub("", reply)
    if not before.rstrip().endswith("<think>"):
        return reply
    if "</think>" not in reply:
        return f"\n</think>\n\n{reply}"
    return _OPENING.sub("", reply) if reply.lstrip().startswith("<think>") else reply
