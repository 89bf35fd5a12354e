"""What the run folder keeps of each step: a line of metrics.jsonl, its samples, and a line of the log."""

from __future__ import annotations

import logging

from rollcall.spec import RunFolder
from rollcall_runner.rl.samples import Group, write_samples
from rollcall_runner.team import Team
from rollcall_runner.telemetry.metrics import MetricsFile
from rollcall_runner.telemetry.monitor import Monitor

log = logging.getLogger(__name__)


class StepLog:
    def __init__(self, team: Team, folder: RunFolder, first_step: int, monitor: Monitor) -> None:
        self._monitor = monitor
        self._samples = folder.samples
        self._metrics = MetricsFile(folder, first_step) if team.is_first else None

    def write(self, step: int, metrics: dict[str, float], groups: list[Group]) -> None:
        if not self._metrics:
            return
        write_samples(self._samples / f"step-{step:06}.jsonl", step, groups)
        self._metrics.append(step, metrics)
        self._monitor.record(step, metrics)
        log.info(
            "step %d: reward %.3f, gradient norm %.3g, log-prob gap %.4f, %.1f s",
            step + 1,
            metrics["rollout/reward_mean"],
            metrics["train/grad_norm"],
            metrics["train/rollout_logprob_abs_diff"],
            metrics["perf/step_s"],
        )
