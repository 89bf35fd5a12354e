"""Runs whose engine sampled from another model than the trainer's. Two such arms may well agree with each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from rollcall.evidence import run as metric
from rollcall.evidence.arms import Pair
from rollcall.evidence.verdict import FAIL, INCONCLUSIVE, Condition
from rollcall.fit.agreement import gap_limit


def disagreements(pairs: Sequence[Pair]) -> Iterator[Condition]:
    """Reports runs whose log-prob gap to the engine passed its limit.

    Today's jobs stop at such a step, but those of release 0.1 went on.
    """
    for role, run in ((role, run) for pair in pairs for role, run in pair._asdict().items()):
        if run.spec.scenario != "rl":
            continue
        gaps, limit = run.column(metric.GAP).filled(0), gap_limit(run.spec.rl)
        is_current = run.column("rollout/staleness").filled(0) == 0
        if (steps := np.flatnonzero(is_current & np.isfinite(gaps) & (gaps > limit))).size:
            figures = f"{role} {run.id} has {gaps[steps[0]]:.3g} a token at step {steps[0] + 1}"
            rule = f"at most {limit:.3g} at each step with samples of the current weights"
            yield Condition("log-prob gap to the engine", FAIL if role == "candidate" else INCONCLUSIVE, figures, rule)
