"""Counts calls to show that the fused log-prob path is live.

Dispatch time waits for no GPU, so it is no speed claim.
"""

from __future__ import annotations

_PREFIX = "train/rl_kernel_linear_logp"
_COUNTED = ("call_count", "token_count", "dispatch_elapsed_s")


class KernelCounters:
    def __init__(self) -> None:
        self._totals: dict[str, float] = dict.fromkeys((*_COUNTED, "fallback_count"), 0)
        self._reported = self.totals()

    def count_call(self, tokens: int, dispatch_s: float) -> None:
        self._totals["call_count"] += 1
        self._totals["token_count"] += tokens
        self._totals["dispatch_elapsed_s"] += dispatch_s

    def count_fallback(self) -> None:
        self._totals["fallback_count"] += 1

    def totals(self) -> dict[str, float]:
        return dict(self._totals)

    def resume(self, totals: dict[str, float]) -> None:
        self._totals, self._reported = dict(totals), dict(totals)

    def report(self) -> dict[str, float]:
        """Returns the totals, and the deltas since the last report."""
        deltas = {name: self._totals[name] - self._reported[name] for name in _COUNTED}
        self._reported = self.totals()
        metrics = {"train/rl_kernel_fallback_count": self._totals["fallback_count"]}
        for span, values in (("total", self._totals), ("delta", deltas)):
            metrics |= {f"{_PREFIX}_{name}_{span}": values[name] for name in _COUNTED}
            metrics[f"{_PREFIX}_tokens_per_call_{span}"] = values["token_count"] / max(values["call_count"], 1)
        return metrics
