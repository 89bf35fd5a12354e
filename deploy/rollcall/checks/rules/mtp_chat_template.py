"""A benchmark of speculative decoding sends its prompts through the chat template."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, Problem

if TYPE_CHECKING:
    from rollcall.checks.shell import Script

SEVERITY = BLOCKING
WHY = "A draft model is trained on chats: on raw prompts its acceptance rate, and so the speed measured, is wrong."

_CLIENTS = ((r"(.*[/._])?bench(mark)?_serving(\.py)?",), ("(.*/)?vllm", "bench", "serve"))
_TEMPLATED = (
    (r"(?s).*--((use|apply)-chat-template|dsv4)\b.*",),
    (r".*/chat/completions|\S*(openai|oai)-chat",),
    ("--endpoint-type", "chat"),
    ("--dataset-name", "speed_bench|spec_bench"),  # vLLM's client applies the template to these itself
    (r"\$\{?@\}?",),  # a wrapper: its caller decides
)
_EAGLE = (
    ("--speculative[-_]algo(rithm)?", "(?i)eagle.*"),
    (r"(?is)--speculative[-_]algo(rithm)?=eagle.*|.*(method|decoding_type)\W+eagle.*",),
    (r"(?i).*method\W*", r"(?i)\W*eagle.*"),
    (r"(?i)eagle\d?",),
)


def check(context: Context) -> Iterator[Problem]:
    def wanted(path: str, text: str) -> bool:
        return ("_serving" in text or "bench serve" in text) and (_named_mtp(path) or "eagle" in text.lower())

    for script in context.scripts("benchmarks", wanted):
        if not _named_mtp(script.path) and not _uses_eagle(script):
            continue
        for command in script.commands:
            client = next(filter(None, (command.find(*form) for form in _CLIENTS)), None)
            if not client or (command.variable and len(command.words) == 1 and ".py" in client.text):
                continue
            if not any(part.find(*form) for part in script.with_variables(command) for form in _TEMPLATED):
                last = command.words[command.words.index(client) + (2 if client.text.endswith("vllm") else 0)]
                message = "this client measures speculative decoding without `--use-chat-template`."
                fix = "Pass it `--use-chat-template`, or use the chat endpoint."
                yield Problem(script.place(last), message, fix, f"{last.raw} --use-chat-template")


def _named_mtp(path: str) -> bool:
    return bool(re.search("(?<![a-z])mtp", path.rpartition("/")[2].lower()))


def _uses_eagle(script: Script) -> bool:
    return any(command.find(*form) for command in script.commands for form in _EAGLE)
