"""A key reads {model-prefix}-{precision}-{hardware}-{framework}[-suffix], with a plain and known prefix."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from rollcall.checks.context import Context
from rollcall.config.entry import Entry
from rollcall.config.problem import BLOCKING, WARNING, Problem, Severity, listing
from rollcall.spec.typos import nearest

SEVERITY = BLOCKING
WHY = "Results are grouped, and scripts found, by the key and the prefix: a wrong one files a run under another name."

_PRECISION = re.compile(r"[-_.]((nv|mx)?fp\d+|bf16|int\d+|w\d+a\d+)(?=$|[-_.])", re.IGNORECASE)
_HARDWARE = re.compile(r"(?<![a-z0-9])(?:g?[abh]|l|v|mi|rtx)\d{2,4}[a-z]*(?![a-z0-9])")
_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]*")


def check(context: Context) -> Iterator[Problem]:
    selected = {entry.key for entry in context.entries}
    taken = {entry.key for entry in context.project.entries}
    for entry in context.project.entries:  # as written: `--set precision=fp32` does not rename an entry
        if entry.key in selected and entry.model_prefix:
            problem = _prefix(entry, context.project.policy.model_prefixes)
            if problem or (entry.precision and entry.framework and (problem := _key(entry, taken))):
                yield problem


def _prefix(entry: Entry, known: Sequence[str]) -> Problem | None:
    prefix, place = entry.model_prefix, entry.place_of("model-prefix")
    if (plain := _PRECISION.sub("", prefix)) != prefix:
        return Problem(place, f"the prefix `{prefix}` holds a precision.", f"Write `{plain}`.", plain)
    if known and prefix not in known:
        near = nearest(prefix, known)
        fix = f"Did you mean `{near}`?" if near else f"Use one of {listing(known)}, or add it to `model-prefixes`."
        return Problem(place, f"the prefix `{prefix}` is not on the policy's list.", fix, near)
    return None


def _key(entry: Entry, taken: set[str]) -> Problem | None:
    key, start = entry.key, f"{entry.model_prefix}-{entry.precision}-"
    family = f"{entry.model_prefix.partition('.')[0]}-{entry.precision}-"  # glm5 for glm5.1
    of_runner = _HARDWARE.findall(entry.runner.lower())

    def problem(message: str, better: str, severity: Severity | None = None) -> Problem:
        better += f"-{re.sub('[^A-Za-z0-9_.+-]', '-', key)}" if better in taken else ""
        return Problem(entry.place, message, f"Rename it `{better}`, or correct the entry.", better, severity)

    hardware, _, rest = key.removeprefix(start if key.startswith(start) else family).partition("-")
    if not (key.startswith((start, family)) and hardware and rest and _KEY.fullmatch(key)):
        suffix = key.partition(f"-{entry.framework}")[2]
        better = f"{start}{of_runner[0] if of_runner else entry.runner.rpartition(':')[2]}-{entry.framework}{suffix}"
        return problem(
            f"the key does not read `{start}{{hardware}}-{entry.framework}[-suffix]`.", re.sub(r"[^\w.+-]", "-", better)
        )
    if not key.startswith(start):
        return problem(f"the key shortens the prefix `{entry.model_prefix}`.", f"{start}{hardware}-{rest}", WARNING)
    if f"-{entry.framework}-" not in f"-{rest}-":
        better = "-".join([f"{start}{hardware}", entry.framework, *rest.split("-")[1:]])
        return problem(f"the key does not name the framework `{entry.framework}`.", better, WARNING)
    if of_runner and hardware not in of_runner:
        message = f"the key says `{hardware}`, but the runner is `{entry.runner}`."
        return problem(message, f"{start}{of_runner[0]}-{rest}", WARNING)
    return None
