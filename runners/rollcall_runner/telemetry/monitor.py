"""Publishes a running job's metrics beyond metrics.jsonl. No failure in here stops the job."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from prometheus_client.registry import Collector

from rollcall.fit.symptoms import Episode, Row
from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.telemetry.prometheus import EngineCollector, RouterCollector, StepCollector, exported
from rollcall_runner.telemetry.sinks import OPENERS, Ending, Sink, points_of

_SINK_PATIENCE_S = 30
_SINK_PATIENCE_AFTER_A_SIGNAL_S = 3  # a cancelled job must end in seconds
log = logging.getLogger(__name__)


class Monitor:
    """Publishes what this rank owns: the first rank the steps, and an engine's leader that engine."""

    def __init__(
        self, spec: JobSpec, folder: RunFolder, is_first: bool, cleanup: ExitStack, at_exit: ExitStack | None = None
    ) -> None:
        """Starts the first rank's exporter and sinks.

        The sinks stay open until `at_exit`, so that they hear of a failure after the last step too.
        """
        self.spec, self._folder, self._cleanup = spec, folder, cleanup
        self._is_finished = False
        self._steps = StepCollector(spec.setting("steps") or 0)
        self._sinks: list[Sink] = []
        if is_first:
            self._export(self._steps, "trainer", 0)
            self._sinks = [
                Sink(name, each, spec, folder) for name, each in OPENERS.items() if spec.monitoring.get(name)
            ]
            (at_exit or cleanup).push(self._close_sinks)

    def show_engine(self, address: Path | str | None, number: int) -> None:
        if address:
            self._export(EngineCollector(address), "engine", number)

    def show_router(self, metrics_url: str) -> None:
        self._export(RouterCollector(metrics_url.removesuffix("/metrics")), "router", 0)

    def record(self, step: int, metrics: Mapping[str, float], rows: Sequence[Row] = ()) -> None:
        """Publishes a step's metrics.

        `rows` are those of all steps so far, from which a sink gets any that it lacks.
        """
        self._steps.update(step, metrics)
        self._is_finished = step + 1 == self.spec.setting("steps")
        for sink in self._sinks:
            earlier = (point for row in rows if row["step"] < step for point in points_of(row["step"], row))
            sink.write(points_of(step, metrics), earlier)

    def show_symptoms(self, episodes: Sequence[Episode]) -> None:
        self._steps.first_steps = {each.symptom: each.first_step for each in episodes if not each.is_over}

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
            own.enter_context(exported(collector, self.spec, self._folder, role, number))
        except OSError as error:
            warn(error)

    def _close_sinks(self, _: object, error: BaseException | None, *__: object) -> None:
        ending: Ending = "failed" if error else "finished" if self._is_finished else "interrupted"
        for sink in self._sinks:
            sink.end(ending)
        if not isinstance(error, SystemExit):
            try:
                return self._await_sinks(_SINK_PATIENCE_S)
            except SystemExit:  # as when another rank has reported the job's failure first
                self._await_sinks(_SINK_PATIENCE_AFTER_A_SIGNAL_S)
                raise
        return self._await_sinks(_SINK_PATIENCE_AFTER_A_SIGNAL_S)

    def _await_sinks(self, patience_s: float) -> None:
        for sink in self._sinks:
            sink.wait(patience_s)
