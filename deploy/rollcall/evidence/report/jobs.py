"""The jobs of a report, each with its row of figures. A job whose folder is missing or damaged still has a row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rollcall.checks.secrets import hide_secrets
from rollcall.evidence import run as metric
from rollcall.evidence.arms import REPEAT_SETTINGS
from rollcall.evidence.outcomes import read_outcomes, read_serving
from rollcall.evidence.paired import percentile_of
from rollcall.evidence.run import Run, described
from rollcall.evidence.steps import WARM_UP
from rollcall.spec import UserError
from rollcall.spec.serving import ServingSummary

_LONGEST_NOTE = 1000
_SERVING_FIGURES = ("output_tokens_per_s_per_gpu", "ttft_p50_s", "tpot_p50_s", "latency_p50_s", "latency_p99_s")


@dataclass
class Job:
    id: str
    folder: Path
    key: str = ""
    state: str = ""  # as the scheduler has it; without one, the folder tells
    note: str = ""
    label: str = ""  # its scenario's name, and the settings that tell it from the scenario's other jobs
    arm: str = ""  # as `label`, without those that only repeat an experiment, and with the key where there are several
    series: str = ""  # as `arm`, without the concurrency
    run: Run | None = None
    figures: dict[str, float | None] = field(default_factory=dict)
    latencies: np.ndarray = field(default_factory=lambda: np.empty(0))
    serving: list[ServingSummary] = field(default_factory=list)


def load(jobs: Sequence[Job]) -> None:
    for job in jobs:
        try:
            _read(job)
        except (UserError, OSError) as error:
            job.state, job.note, job.run, job.figures, job.serving = "unreadable", str(error), None, {}, []
        job.note = hide_secrets(job.note[: 2 * _LONGEST_NOTE])[:_LONGEST_NOTE]
    _name(jobs)


def _read(job: Job) -> None:
    if not (job.folder / "spec.json").exists():
        job.state = job.state or "not started"
        return
    job.run = run = Run(job.folder)
    job.id, job.key = run.id, run.spec.key
    job.state = job.state or (str(run.result.status) if run.result else "unfinished")
    if not job.note and run.result and run.result.error:
        job.note = str(run.result.error)
    if run.folder.requests.exists():
        answered = (record for record in read_outcomes(run).values() if not record.error)
        job.latencies = np.array([record.latency_s for record in answered if record.latency_s])
    job.serving = read_serving(run)
    job.figures = _figures(run)
    if job.latencies.size:
        job.figures |= {f"latency_p{each}_s": percentile_of(job.latencies, each) for each in (50, 99)}


def _figures(run: Run) -> dict[str, float | None]:
    rewards = run.column(metric.REWARD).compressed()
    window = max(1, len(rewards) // 5)  # one step's reward is too noisy to compare
    summary = run.result.summary if run.result and isinstance(run.result.summary, dict) else {}
    summary = {name: value for name, value in summary.items() if isinstance(value, int | float)}
    peak = _of(np.max, run.column(metric.PEAK_VRAM).compressed())
    return {
        "steps": run.steps_done if run.spec.scenario == "rl" else None,
        "reward_first": _of(np.mean, rewards[:window]),
        "reward_last": _of(np.mean, rewards[-window:]),
        "eval_reward_first": summary.get("eval_first"),
        "eval_reward": summary.get("eval_last"),
        "step_s": _of(np.mean, steady(run, metric.STEP_S)),
        "logprob_s": _of(np.mean, steady(run, metric.LOGPROB_S)),
        "tokens_per_s": _of(np.mean, steady(run, metric.TOKENS_PER_S)),
        "peak_vram_bytes": peak or None,
        "estimated_vram_bytes": summary.get("peak_vram_estimate_bytes"),
        "logprob_gap_max": _of(np.max, run.column(metric.GAP).compressed()),
        "fallbacks": _of(np.max, run.column(metric.FALLBACKS).compressed()),
    } | {name: summary.get(name) for name in _SERVING_FIGURES}


def steady(run: Run, name: str) -> np.ndarray:
    """Without the warm-up steps, if there are others."""
    column = run.column(name)
    return np.asarray(column[WARM_UP if len(column) > WARM_UP else 0 :].compressed())


def _of(statistic: Any, values: np.ndarray) -> float | None:
    with np.errstate(all="ignore"):
        return float(statistic(values)) if values.size else None


def by_scenario(runs: Iterable[Run]) -> dict[tuple[str, str, str], list[Run]]:
    scenarios: dict[tuple[str, str, str], list[Run]] = {}
    for run in runs:
        scenarios.setdefault((run.spec.key, run.spec.scenario, run.spec.name), []).append(run)
    return scenarios


def _name(jobs: Sequence[Job]) -> None:
    owners = {job.run: job for job in jobs if job.run}
    scenarios = by_scenario(owners)
    several_keys = len({key for key, _, _ in scenarios}) > 1
    for (key, kind, name), runs in scenarios.items():
        first = runs[0].settings
        varying = dict.fromkeys(n for run in runs for n in run.settings | first if run.settings.get(n) != first.get(n))
        prefix = [key] * several_keys + [name] * (len(scenarios) > 1)
        are_told_apart = len({owners[run].label for run in runs}) == len(runs)  # several submissions' may not be
        for run in runs:
            job, own = owners[run], {each: run.settings.get(each) for each in varying}
            job.label = job.label if job.label and are_told_apart else _words([name], own, ())
            job.arm = _words(prefix, own, REPEAT_SETTINGS) or name or kind
            job.series = _words(prefix, own, (*REPEAT_SETTINGS, "conc")) or name or kind


def _words(prefix: list[str], settings: dict[str, Any], leave_out: Sequence[str]) -> str:
    kept = {name: value for name, value in settings.items() if name not in leave_out}
    return hide_secrets(" ".join(filter(None, [*prefix, described(kept)])))
