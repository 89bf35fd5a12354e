"""Also pays for the right call, since the smallest model seldom gets both that and the answer right at the start."""

import re
from typing import Any


def shaped(completion: str, answer: int, *, turns: list[dict[str, Any]]) -> dict[str, float]:
    """Gives a half if the only call found the answer, and a half if the reply gives no other number."""
    found = [turn["content"] for turn in turns if turn["role"] == "tool"] == [str(answer)]
    right = re.findall(r"\d+", completion) == [str(answer)]
    return {"score": (found + right) / 2, "found": found, "right": right}
