"""Says which step of a job is its best. That step's checkpoint is kept beside the newest ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rollcall.spec.eval_sets import Measure, loss_metric


def held_out_score(row: Mapping[str, Any], prefix: str = "eval") -> float | None:
    """Gives a step's held-out reward, or minus its held-out loss, so that the higher is the better."""
    for sign, name in ((1, Measure().metric(prefix)), (-1, loss_metric("", prefix))):
        if isinstance(value := row.get(name), int | float):
            return sign * value
    return None


def best_step(rows: Iterable[Mapping[str, Any]]) -> int | None:
    """Returns the steps done at the best held-out score in these rows of metrics; of equals, the earliest."""
    scores = {row["step"] + 1: x for row in rows if (x := held_out_score(row)) is not None and math.isfinite(x)}
    return max(scores, key=scores.__getitem__, default=None)
