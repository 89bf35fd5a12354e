"""vLLM and ATOM scripts turn expert parallelism on only where the job asks for it, and with their own flag."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rollcall.checks.context import Context
from rollcall.config.problem import WARNING, Problem

if TYPE_CHECKING:
    from rollcall.checks.shell import Command, Script

SEVERITY = WARNING
WHY = "The server would run with another layout than the one that its results are filed under."

_FIX = 'Pass `--enable-expert-parallel` only inside `if [ "$EP_SIZE" -gt 1 ]`.'
_VLLM_OR_ATOM = (("(.*/)?vllm", "serve"), (r"(vllm|atom)\.entrypoints\..*",), (r"dynamo\.vllm",))


def check(context: Context) -> Iterator[Problem]:
    for script in context.scripts("benchmarks", lambda _, text: "-expert-parallel" in text):
        servers = [command for command in script.commands if any(command.find(*form) for form in _VLLM_OR_ATOM)]
        if not servers and not re.search("vllm|atom", script.path.rpartition("/")[2]):
            continue
        sglang = [command for command in script.commands if command.find(r"sglang(\..*)?")]
        for_sglang = {part for command in sglang for part in script.with_variables(command)}
        for command in script.commands:
            if command not in for_sglang and (word := command.find("--expert-parallel-size(=.*)?")):
                yield Problem(
                    script.place(word), "`--expert-parallel-size` is SGLang's flag, not vLLM's or ATOM's.", _FIX
                )
            if (word := command.find("--enable-expert-parallel")) and _passed_without_ep(script, command):
                yield Problem(script.place(word), "`--enable-expert-parallel` is passed even where EP_SIZE is 1.", _FIX)


def _passed_without_ep(script: Script, command: Command) -> bool:
    from rollcall.checks.shell_conditions import reachable

    if not reachable(command, _without_ep):
        return False
    if not command.variable:
        return True
    later = [
        other
        for other in script.stored_in(command.variable)
        if other.nodes[-1].start_byte > command.nodes[-1].start_byte
    ]
    if any(reachable(other, _without_ep) and not reachable(other, _with_ep) for other in later):
        return False  # the variable is set again where there is no expert parallelism
    uses = [other for other in script.commands if any(command.variable in word.variables for word in other.words)]
    return not uses or any(reachable(use, _without_ep) for use in uses)


def _without_ep(variable: str) -> str | None:
    if re.search("(^|_)EP(_SIZE)?$", variable):
        return "false" if "ENABLE" in variable else "1"
    return "false" if variable == "DP_ATTENTION" else None  # with it, experts are spread over the data ranks


def _with_ep(variable: str) -> str | None:
    return {"1": "8", "false": "true"}.get(_without_ep(variable) or "")
