"""Formats numbers for people to read, and for strict JSON."""

from __future__ import annotations

import math
from typing import Any

from rollcall.evidence.intervals import Interval


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.3g}"


def amount(metric: str, value: float) -> str:
    """Formats a value with the unit that the metric's name ends in."""
    if metric.endswith("_bytes"):
        return f"{value / 2**30:.2f} GiB"
    if metric.endswith("_s") and not metric.endswith("_per_s"):
        return f"{number(value * 1000)} ms" if abs(value) < 1 else f"{number(value)} s"
    return number(value)


def change(interval: Interval, relative: bool) -> str:
    form = "{:+.1%}" if relative else "{:+.3g}"
    estimate, low, high = map(form.format, interval)
    return f"{estimate} [{low}, {high}]"


def json_safe(value: Any) -> Any:
    """Replaces numbers that are not finite with None, at any depth, since strict JSON has no NaN."""
    if isinstance(value, Interval):
        return json_safe(value._asdict())
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
