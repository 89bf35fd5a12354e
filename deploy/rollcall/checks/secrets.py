"""Recognises a secret's value, so that it can be reported and never repeated."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rollcall.spec.masking import TOKEN_FORMS

_SECRET_NAME = r"(?:(?<![a-z])token|secret|passw(?:or)?d|(?:api|access|secret|private)[-_]?key)"
_ASSIGNED = re.compile(
    # NAME=value, name: value and `--name, value`. A value that starts with $ or < only stands for the secret.
    rf"""(?:{_SECRET_NAME}["']?(?:=|:\s+)|--[a-z-]*{_SECRET_NAME}["']?[,\s]\s*(?:-\s+)?)["']?"""
    r"""(?![$<{*\[/-])((?=[^\s"',\]}]*[0-9])[^\s"',\]}]{8,})""",
    re.IGNORECASE,
)
_EXPORTED = re.compile(r"\b[A-Z_]*(?:_TOKEN|SECRET|PASSWORD|_API_KEY)(?:=|:\s+)[\"']?([A-Za-z0-9][^\s\"',\]}]{5,})")
_IN_URL = re.compile(r"://[^\s/:@]+:(?![$<{*])([^\s/@]+)@")
# Looking for these words is many times faster than the patterns, which then run on a few lines only.
_HINTS = (
    *("token", "secret", "passw", "key", "@", "_pat_", "glpat-", "ghp_", "gho_", "ghu_", "ghs_", "ghr_"),
    *("hf_", "nvapi-", "sk-", "wandb_", "xox", "akia", "asia"),
)


def secret_spans(text: str, prose: bool = False) -> Iterator[tuple[int, int]]:
    """Yields where each secret starts and ends, in order. In `prose`, "token: 128000ms" is no assignment."""
    patterns = (TOKEN_FORMS, _IN_URL) if prose else (TOKEN_FORMS, _ASSIGNED, _EXPORTED, _IN_URL)
    lowered, starts = text.encode("ascii", "replace").lower().decode(), set()
    for hint in _HINTS:
        position = lowered.find(hint)
        while position >= 0:
            starts.add(lowered.rfind("\n", 0, position) + 1)
            position = lowered.find(hint, _line_end(text, position))
    spans = set()
    for start in starts:
        end = _line_end(text, _line_end(text, start) + 1)  # the value of a flag may be the next item of a list
        spans |= {found.span(1) for pattern in patterns for found in pattern.finditer(text, start, end)}
    reached = 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= reached:
            yield start, end
            reached = end


def hide_secrets(text: str) -> str:
    """Replaces each secret with as many asterisks, so that columns stay where they were."""
    for start, end in list(secret_spans(text)):
        text = text[:start] + "*" * (end - start) + text[end:]
    return text


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end
