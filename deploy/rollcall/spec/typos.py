"""Guesses what a name that is unknown was meant to be."""

from __future__ import annotations

from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is most likely a typo for."""
    import difflib

    folded = {choice.lower().replace("_", "-"): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].lower().replace("_", "-"), folded, n=1)
    return folded[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    near = nearest(word, choices)
    return f" Did you mean `{near}`?" if near else ""
