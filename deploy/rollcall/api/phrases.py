"""Words lists of steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

_MOST_RANGES = 12


def step_list(steps: Iterable[int]) -> str:
    """Joins neighbours, as in `steps 1-4, 10`. A long list keeps its ends."""
    numbers = sorted(steps)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    parts = parts if len(parts) <= _MOST_RANGES else [*parts[:3], "...", *parts[4 - _MOST_RANGES :]]
    return f"step{'s' * (len(numbers) > 1)} {', '.join(parts)}"
