"""Reads the size that a job's own flags give vLLM's KV cache, which then ignores `gpu-memory-utilization`."""

from __future__ import annotations

import re
from collections.abc import Sequence

_FLAG = re.compile(r"(?:^| )--kv[-_]cache[-_]memory[-_]bytes[ =](\d+(?:\.\d+)?)([kKmMgGtT]?)(?= |$)")


def fixed_cache_bytes(extra_args: Sequence[str]) -> float:
    """Gives 0 where vLLM sizes the cache itself. As in vLLM, the last flag wins, and capital units are binary."""
    number, unit = (_FLAG.findall(" ".join(extra_args)) or [("0", "")])[-1]
    return float(number) * (1024 if unit.isupper() else 1000) ** " kmgt".index(unit.lower() or " ")
