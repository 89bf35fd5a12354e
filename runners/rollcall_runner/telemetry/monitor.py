"""Publishes a running job's metrics beyond metrics.jsonl. No failure in here stops the job."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from prometheus_client.registry import Collector

from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.telemetry.prometheus import EngineCollector, RouterCollector, StepCollector, exported
from rollcall_runner.telemetry.sinks import OPENERS, Sink

_SINK_PATIENCE_S = 30
_SINK_PATIENCE_AFTER_AN_ERROR_S = 3  # a cancelled job must end in seconds
log = logging.getLogger(__name__)


class Monitor:
    """Publishes what this rank owns: the first rank the steps, and an engine's leader that engine."""

    def __init__(self, spec: JobSpec, folder: RunFolder, is_first: bool, cleanup: ExitStack) -> None:
        self._spec, self._folder, self._cleanup = spec, folder, cleanup
        self._steps = StepCollector(spec.setting("steps") or 0)
        self._sinks: list[Sink] = []
        if is_first:
            self._export(self._steps, "trainer", 0)
            self._sinks = [
                Sink(name, each, spec, folder) for name, each in OPENERS.items() if spec.monitoring.get(name)
            ]
            cleanup.push(self._close_sinks)

    def show_engine(self, address: Path | str | None, number: int) -> None:
        if address:
            self._export(EngineCollector(address), "engine", number)

    def show_router(self, metrics_url: str) -> None:
        self._export(RouterCollector(metrics_url.removesuffix("/metrics")), "router", 0)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        self._steps.update(step, metrics)
        for sink in self._sinks:
            sink.write(step, metrics)

    def _export(self, collector: Collector, role: str, number: int) -> None:
        def warn(error: OSError) -> None:
            log.warning("The %s's Prometheus metrics failed, and the job goes on without them: %s", role, error)

        def close() -> None:
            try:
                own.close()
            except OSError as error:
                warn(error)

        own = ExitStack()
        self._cleanup.callback(close)
        try:
            own.enter_context(exported(collector, self._spec, self._folder, role, number))
        except OSError as error:
            warn(error)

    def _close_sinks(self, error_type: object, *_: object) -> None:
        for sink in self._sinks:
            sink.close(_SINK_PATIENCE_AFTER_AN_ERROR_S if error_type else _SINK_PATIENCE_S)
