"""Records each step in the run folder: a line of metrics.jsonl, its samples, and a line of the log."""

from __future__ import annotations

import logging
from typing import Any

from rollcall.spec import RunFolder
from rollcall.spec.algorithms import supervised_loss
from rollcall_runner.rl.health import Health
from rollcall_runner.rl.sample_files import SampleFiles
from rollcall_runner.runtime.failures import Failure
from rollcall_runner.runtime.team import Team
from rollcall_runner.telemetry.metrics import MetricsFile
from rollcall_runner.telemetry.monitor import Monitor
from rollcall_runner.training.checkpoint_files import METRICS_FILE, Checkpoint
from rollcall_runner.training.sample import Group

log = logging.getLogger(__name__)
_SHORT_WAIT_S, _SMALL_SHARE = 2, 0.1  # of a step
_SHOWN = {
    "rollout/reward_mean": "reward %.3f",
    "train/grad_norm": "gradient norm %.3g",
    "train/rollout_logprob_abs_diff": "log-prob gap %.4f",
    "perf/step_s": "%.1f s",
}


class StepLog:
    """Records steps. Only the first rank writes."""

    def __init__(
        self,
        team: Team,
        folder: RunFolder,
        start: Checkpoint | None,
        monitor: Monitor,
        samples: SampleFiles | None = None,
    ) -> None:
        self._team, self._monitor, self._samples = team, monitor, samples
        self._metrics, self._has_told_of_wait = None, False
        if team.is_first:
            has_rows = start and (start.path / METRICS_FILE).exists()  # version 1 has none
            source = start.path / METRICS_FILE if start and has_rows else folder.metrics
            self._metrics = MetricsFile(folder, source, start.steps_done if start else 0)
            self._health = Health(monitor.spec, folder, self._metrics.rows)
            monitor.show_symptoms(self._health.episodes)

    @property
    def rows(self) -> list[dict[str, Any]]:
        return self._metrics.rows if self._metrics else []

    @property
    def text(self) -> str:
        return self._metrics.text if self._metrics else ""

    def write(self, step: int, metrics: dict[str, float], groups: list[Group]) -> None:
        if self._metrics:
            self._metrics.add(step, metrics)
            self._team.failures.attempt(lambda: self._write(step, metrics, groups))
            if reason := self._health.reason_to_stop(step + 1):
                self._team.failures.report(Failure(reason))  # as after any such failure, the loop saves

    def amend(self, metrics: dict[str, float]) -> None:
        """Adds metrics to the newest step's row."""
        if self._metrics:
            row = self._metrics.rows[-1]
            row |= metrics
            self._metrics.rewrite()
            metrics = {name: value for name, value in row.items() if "/" in name}
            self._monitor.record(row["step"], metrics, self._metrics.rows)

    def drop_evaluations(self) -> None:
        """Removes the held-out scores of the steps so far, which a parent measured in another way."""
        if metrics := self._metrics:
            metrics.rows = [{k: v for k, v in row.items() if not k.startswith("eval")} for row in metrics.rows]
            metrics.rewrite()

    def close(self) -> list[dict[str, Any]]:
        """Rewrites metrics.jsonl whole, whatever has happened to it, and returns all rows."""
        assert self._metrics
        self._metrics.rewrite()
        return self._metrics.rows

    def _write(self, step: int, metrics: dict[str, float], groups: list[Group]) -> None:
        assert self._metrics
        if self._samples:
            self._samples.write(step, groups)
        self._health.add(self._metrics.rows[-1])  # first, so that whoever sees the step finds its symptoms
        self._metrics.append_newest()
        self._monitor.record(step, metrics, self._metrics.rows)
        self._monitor.show_symptoms(self._health.episodes)
        figures = [f"loss {loss:.4f}"] if (loss := supervised_loss(metrics)) is not None else []
        figures += [form % metrics[name] for name, form in _SHOWN.items() if name in metrics]
        log.info("step %d: %s", step + 1, ", ".join(figures))
        if not self._has_told_of_wait and (wait := reward_wait([metrics])):
            self._has_told_of_wait = True
            log.warning("This step waited for the reward %s", wait)


def reward_wait(rows: list[dict[str, Any]]) -> str | None:
    """Words the wait for the reward after the last reply, where it is worth a change."""
    waited, whole = (sum(row.get(name) or 0 for row in rows) for name in ("perf/reward_s", "perf/step_s"))
    if waited < max(_SHORT_WAIT_S * len(rows), _SMALL_SHARE * whole):
        return None
    return f"{waited:,.1f} s of {whole:,.1f} s. Raise `reward-concurrency` to score more samples at once."
