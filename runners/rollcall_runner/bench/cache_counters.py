"""Reads the cache hits that the engines and the router themselves count."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from rollcall.spec import write_atomically
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.runtime.server_requests import get_text

THRESHOLD = 0.3  # the router's default: it follows a prefix that is more than this share of the prompt
_MATCH = re.compile(rb"Cache match for model .*?: matched_chars=(\d+), input_chars=(\d+)")
# vllm-router 0.1.15 declares counters of hits and misses, but never counts. Only its debug log tells.
LOG_MATCHES = {"RUST_LOG": "warn,vllm_router_rs::policies::cache_aware=debug"}


def read_counters(urls: Mapping[str, str], logs: Path) -> Counter[str]:
    """Sums the counters over labels and servers. Each server's page is kept in `logs`, under its name in `urls`."""
    totals: Counter[str] = Counter()
    for name, url in urls.items():
        try:
            page = get_text(url, timeout_s=60)
        except OSError as error:
            raise JobError(f"{name} did not give its metrics ({error}). See its log in {logs}.") from error
        write_atomically(logs / f"prometheus-{name}.txt", page)
        for family in text_string_to_metric_families(page):
            for sample in family.samples if family.type == "counter" else ():
                totals[sample.name] += int(sample.value)
    return totals


def hit_rates(counted: Counter[str], router_log: Path) -> dict[str, float]:
    """Returns the engines' hit rate over prompt tokens, and the router's over requests that it placed by prefix."""
    matches = _MATCH.findall(router_log.read_bytes()) if router_log.exists() else []
    shares = {
        "engine_cache_hit_rate": (counted["vllm:prefix_cache_hits_total"], counted["vllm:prefix_cache_queries_total"]),
        "router_cache_hit_rate": (sum(int(known) > THRESHOLD * int(whole) for known, whole in matches), len(matches)),
    }
    return {name: hits / queries for name, (hits, queries) in shares.items() if queries}
