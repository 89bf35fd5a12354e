"""Loads a report's jobs, each with its figures. A job whose folder is missing or damaged still has a row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from rollcall.checks.gate_needs import REPEAT_SETTINGS, WARM_UP, set_names
from rollcall.evidence import run as metric
from rollcall.evidence.currency import mark_outdated
from rollcall.evidence.failed_samples import failed_in_evaluations, failed_in_training
from rollcall.evidence.hiding import Hider
from rollcall.evidence.outcomes import read_outcomes, read_serving
from rollcall.evidence.paired import percentile_of
from rollcall.evidence.run import Run, described
from rollcall.evidence.symptoms import symptoms_in
from rollcall.evidence.usage_sums import JobUse
from rollcall.fit.symptoms import Episode
from rollcall.spec import State, UserError
from rollcall.spec.eval_sets import Measure, loss_metric
from rollcall.spec.serving import ServingSummary
from rollcall.spec.windows import level_window

_LONGEST_NOTE = 1000
_SERVING_FIGURES = ("output_tokens_per_s_per_gpu", "ttft_p50_s", "tpot_p50_s", "latency_p50_s", "latency_p99_s")


class Surroundings(NamedTuple):
    """Describes the project that a report is written in."""

    root: Path
    runs: Path
    passed_on: Sequence[str]  # the variables that its runners name in `env`


@dataclass
class Job:
    id: str
    folder: Path
    key: str = ""
    # The scheduler gives the state. Where it has none, the folder tells.
    state: Literal[State, "", "not started", "unfinished", "unreadable"] = ""
    note: str = ""
    label: str = ""  # its scenario's name, and the settings that tell it from the scenario's other jobs
    arm: str = ""  # as `label`, without those that only repeat an experiment, and with the key where there are several
    series: str = ""  # as `arm`, without the concurrency
    lineage: str = ""  # the jobs that it goes on from
    run: Run | None = None  # None without a spec that can be read
    settings: dict[str, Any] | None = None  # the spec's, without secrets
    figures: dict[str, float | None] = field(default_factory=dict)
    latencies: np.ndarray = field(default_factory=lambda: np.empty(0))
    serving: list[ServingSummary] = field(default_factory=list)
    use: JobUse | None = None
    symptoms: list[Episode] = field(default_factory=list)

    @property
    def is_damaged(self) -> bool:
        return self.state == "unreadable"


def load(jobs: Sequence[Job], project: Surroundings | None = None) -> Hider:
    for job in jobs:
        try:
            _read(job)
        except (UserError, OSError) as error:
            job.state, job.note, job.figures, job.serving = "unreadable", str(error), {}, []
        job.figures |= job.use.figures if job.use else {}  # a damaged job was paid for too
    if project:
        _mark_outdated([job for job in jobs if job.state in ("succeeded", "outdated")], project)
    _name(jobs)
    hide = Hider((job.run for job in jobs if job.run), project.passed_on if project else ())
    for job in jobs:
        job.note = hide(job.note[: 10 * _LONGEST_NOTE])[:_LONGEST_NOTE]
        job.label, job.arm, job.series = hide([job.label, job.arm, job.series])
        job.lineage = hide(job.run.history) if job.run else ""
        job.settings = hide(job.run.spec.settings) if job.run else None
    return hide


def _mark_outdated(jobs: Sequence[Job], project: Surroundings) -> None:
    mark_outdated((job.run for job in jobs if job.run), project.root, project.runs)
    for job in jobs:
        if job.run and job.run.outdated:
            job.state, job.note = "outdated", f"{job.run.outdated}\n{job.note}".strip()


def _read(job: Job) -> None:
    if not (job.folder / "spec.json").exists():
        job.state = job.state or "not started"
        return
    job.run = run = Run(job.folder)
    job.id, job.key = run.id, run.spec.key
    job.use = JobUse(run.folder, run.spec)
    job.state = job.state or (run.result.status if run.result else "unfinished")
    if not job.note and run.result and run.result.error:
        job.note = str(run.result.error)
    requests = read_outcomes(run).values()
    job.latencies = np.array([record.latency_s for record in requests if record.latency_s and not record.error])
    job.serving = read_serving(run)
    job.figures = _figures(run) | (
        _of_samples(job, run) | _of_sets_and_sources(run) if run.spec.scenario == "rl" else {}
    )
    job.figures |= _of_sft(run) if run.spec.scenario == "sft" else {}
    job.symptoms = symptoms_in(job.folder) if run.steps_done else []
    if requests:
        job.figures["failed_requests"] = sum(bool(record.error) for record in requests)
    if job.latencies.size:
        job.figures |= {f"latency_p{each}_s": percentile_of(job.latencies, each) for each in (50, 99)}


def _figures(run: Run) -> dict[str, float | None]:
    rewards = run.column(metric.REWARD).compressed()
    window = level_window(len(rewards))
    summary = _summary(run)
    peak = _of(np.max, run.column(metric.PEAK_VRAM).compressed())
    return {
        "steps": run.steps_done if run.spec.is_training else None,
        "reward_first": _of(np.mean, rewards[:window]),
        "reward_last": _of(np.mean, rewards[-window:]),
        "eval_reward_first": _latest(run, metric.EVAL_BEFORE),
        "eval_reward": _latest(run, metric.EVAL),
        "eval_truncated_share_first": _latest(run, metric.TRUNCATED_BEFORE),
        "eval_truncated_share": _latest(run, metric.EVAL_TRUNCATED),
        "step_s": _of(np.mean, steady(run, metric.STEP_S)),
        "logprob_s": _of(np.mean, steady(run, metric.LOGPROB_S)),
        "tokens_per_s": _of(np.mean, steady(run, metric.TOKENS_PER_S)),
        "peak_vram_bytes": peak or None,
        "estimated_vram_bytes": summary.get("peak_vram_estimate_bytes"),
        "logprob_gap_max": _of(np.max, run.column(metric.GAP).compressed()),
        "fallbacks": _of(np.max, run.column(metric.FALLBACKS).compressed()),
    } | {name: summary.get(name) for name in _SERVING_FIGURES}


def _of_sft(run: Run) -> dict[str, float | None]:
    losses, summary = run.column(metric.LOSS).compressed(), _summary(run)
    window = level_window(len(losses))
    return {
        "loss_first": _of(np.mean, losses[:window]),
        "loss_last": _of(np.mean, losses[-window:]),
        "eval_loss_first": _latest(run, metric.EVAL_LOSS_BEFORE),
        "eval_loss": _latest(run, metric.EVAL_LOSS),
        **{loss_metric(name): _latest(run, loss_metric(name)) for name in set_names(run.settings)},
        **{name: summary.get(name) for name in ("dropped_prompts", "eval_trained_problems")},
    }


def _of_sets_and_sources(run: Run) -> dict[str, float | None]:
    """Returns the figures of each held-out set and data source, by their metrics' names."""
    held_out = {each.metric(): _latest(run, each.metric()) for each in run.measures if each != Measure()}
    return held_out | {name: value for name, value in _summary(run).items() if name.startswith("rollout/")}


def _of_samples(job: Job, run: Run) -> dict[str, float | None]:
    """Says how many samples and problems have no part, or a doubtful one, in the job's scores."""
    counts: dict[str, float | None] = {"failed_samples": failed_in_training(run).failed}
    try:
        counts["eval_failed_samples"] = failed_in_evaluations(run).failed
    except (UserError, OSError) as error:
        job.note = job.note or f"Its evaluations cannot be read: {error}"
    return counts | {name: _summary(run).get(name) for name in ("dropped_prompts", "eval_trained_problems")}


def _summary(run: Run) -> dict[str, float]:
    summary = run.result.summary if run.result else {}
    return {name: value for name, value in summary.items() if isinstance(value, int | float)}


def _latest(run: Run, name: str) -> float | None:
    if not run.steps_done:  # a job that only evaluates has its scores in its summary
        return _summary(run).get(name)
    values = run.column(name).compressed()
    return float(values[-1]) if values.size else None


def steady(run: Run, name: str) -> np.ndarray:
    """Returns a metric's values after the warm-up, or all of them if the run is no longer than that."""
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
            if any(link.how == "continued" for link in run.lineage):  # no mean mixes it with runs from the start
                job.arm = f"{job.arm} (continued)"
            if run.outdated:  # so that no curve or mean mixes it with the job that replaced it
                job.arm, job.series = f"{job.arm} (outdated)", f"{job.series} (outdated)"


def _words(prefix: list[str], settings: dict[str, Any], leave_out: Sequence[str]) -> str:
    kept = {name: value for name, value in settings.items() if name not in leave_out}
    return " ".join(filter(None, [*prefix, described(kept)]))
