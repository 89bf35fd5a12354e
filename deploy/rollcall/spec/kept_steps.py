"""Says which step of a job is its best. That step's checkpoint is kept beside the newest ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rollcall.spec.eval_sets import Measure


def best_step(rows: Iterable[Mapping[str, Any]]) -> int | None:
    """Returns the steps done at the highest held-out reward in these rows of metrics; of equals, the earliest."""
    metric = Measure().metric()
    scored = [row for row in rows if isinstance(row.get(metric), int | float) and math.isfinite(row[metric])]
    return max(scored, key=lambda row: row[metric])["step"] + 1 if scored else None
