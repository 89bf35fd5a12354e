"""Also pays for the way to the answer, since the smallest model seldom gets all of it right at the start."""

import re
from typing import Any


def shaped(completion: str, answer: int, *, turns: list[dict[str, Any]]) -> dict[str, float]:
    """Gives a quarter for a call that worked, another if it alone found the answer, and a half for giving that."""
    results = [turn["content"] for turn in turns if turn["role"] == "tool"]
    called, found = any(result.isdigit() for result in results), results == [str(answer)]
    right = re.findall(r"\d+", completion) == [str(answer)]
    return {"score": called / 4 + found / 4 + right / 2, "called": called, "found": found, "right": right}
