"""Serves Prometheus endpoints, each with a file by which Prometheus finds it for as long as it lives."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rollcall.fit.symptoms import SYMPTOMS
from rollcall.spec import JobSpec, RunFolder, write_atomically, write_json
from rollcall_runner.runtime.server_requests import get_text

_ENGINE_PATIENCE_S = 5
# Prometheus derives these from the totals.
_LEFT_OUT = re.compile(r"_delta$|_per_call_")
_SPELLINGS = {
    "fallback_count$": "fallbacks_total",
    "_per_s$": "_per_second",
    "_s(?=$|_total$)": "_seconds",
    r"\W": "_",
}


class StepCollector(Collector):
    """Exports the newest value of each metric of metrics.jsonl."""

    def __init__(self, steps: int) -> None:
        self._values = {"steps_planned": float(steps), "start_timestamp_s": time.time()}
        self.first_steps: Mapping[str, int] = {}  # of the symptoms that the job has now

    def update(self, step: int, metrics: Mapping[str, float]) -> None:
        progress = {"steps_done": step + 1, "last_step_timestamp_s": time.time()}
        self._values = {**self._values, **metrics, **progress}  # replaced whole, since a scrape runs in another thread

    def collect(self) -> Iterator[Metric]:
        for key, value in self._values.items():
            if not _LEFT_OUT.search(key):
                name = prometheus_name(key)
                yield (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, key, value)
        summary = "The step at which a symptom began, or 0 while the job does not have it."
        symptoms = GaugeMetricFamily("rollcall_symptom_first_step", summary, labels=["symptom"])
        for name in SYMPTOMS:
            symptoms.add_metric([name], self.first_steps.get(name, 0))
        yield symptoms


class EngineCollector(Collector):
    """Passes on vLLM's own metrics. Its socket has control routes too, so it stays private and only these get out."""

    def __init__(self, address: Path | str) -> None:
        self._address = address  # a Unix socket, or a URL

    def collect(self) -> Iterator[Metric]:
        try:
            families = list(text_string_to_metric_families(self._ask()))
        except (OSError, ValueError):
            families = []
        yield GaugeMetricFamily("rollcall_engine_up", "Whether the engine gave its metrics.", bool(families))
        yield from (family for family in families if family.name.startswith("vllm"))

    def _ask(self) -> str:
        if isinstance(self._address, Path):
            return get_text("http://localhost/metrics", _ENGINE_PATIENCE_S, unix_socket=self._address)
        return get_text(f"http://{self._address.removeprefix('http://')}/metrics", _ENGINE_PATIENCE_S)


class RouterCollector(EngineCollector):
    def collect(self) -> Iterator[Metric]:
        with suppress(OSError, ValueError):
            yield from list(text_string_to_metric_families(self._ask()))


def prometheus_name(key: str) -> str:
    for pattern, spelling in _SPELLINGS.items():
        key = re.sub(pattern, spelling, key)
    return f"rollcall_{key}"


@contextmanager
def exported(collector: Collector, spec: JobSpec, folder: RunFolder, role: str, number: int) -> Iterator[None]:
    """Serves a collector where `monitoring.listen` says, and leaves its last values among the logs."""
    registry, listen = CollectorRegistry(), spec.telemetry.listen or "none"
    registry.register(collector)
    snapshot = folder.logs / f"prometheus-{role}-{number}.txt"
    with ExitStack() as cleanup:
        cleanup.callback(lambda: write_atomically(snapshot, generate_latest(registry).decode()))
        if listen != "none":
            bound, host = ("0.0.0.0", socket.gethostname()) if listen == "node" else ("127.0.0.1", "127.0.0.1")
            server, _ = start_http_server(0, bound, registry)
            cleanup.callback(server.server_close)
            cleanup.callback(server.shutdown)
            cleanup.enter_context(discoverable(f"{host}:{server.server_port}", spec, folder, role, number))
        yield


@contextmanager
def discoverable(address: str, spec: JobSpec, folder: RunFolder, role: str, number: int) -> Iterator[None]:
    """Lists a trainer, engine or router for Prometheus, under a name that outlives its address after a requeue."""
    labels = {"run": spec.id, "key": spec.key, "scenario": spec.name, "role": role, "instance": f"{role}-{number}"}
    path = folder.targets / f"{spec.id}.{role}-{number}.json"
    folder.targets.mkdir(exist_ok=True)
    write_json(path, [{"targets": [address], "labels": labels}])
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
