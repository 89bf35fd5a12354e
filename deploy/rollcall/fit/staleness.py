"""Says how far generation may run ahead of training, and which settings that needs."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.spec.settings import RlKey, RlSettings


def lead_of(settings: RlSettings) -> int:
    """Returns the most steps by which a token's weights may be older than those that train on it."""
    return max(settings.max_staleness, int(settings.overlap))


def staleness_refusals(settings: RlSettings) -> Iterator[tuple[RlKey, str, str]]:
    if settings.overlap and not settings.rollout_gpus:
        cause = "`overlap` generates during training, so the engines need GPUs of their own."
        yield "overlap", cause, "Set `rollout-gpus`, or write `max-staleness: 1` in place of `overlap`."
    if lead_of(settings) and not settings.importance_cap:
        name: RlKey = "max-staleness" if settings.max_staleness else "overlap"
        cause = f"`{name}` trains on samples of older weights, which needs a correction."
        yield name, cause, "Set `importance-cap: 2`."
