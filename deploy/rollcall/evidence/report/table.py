"""Builds the table of jobs, which every form of the report has."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from typing import Any

from rollcall.evidence.figures import amount
from rollcall.evidence.report.jobs import Job
from rollcall.evidence.symptoms import in_words
from rollcall.spec.lookup import planned_steps
from rollcall.sweep.axes import flatten

HEADINGS = {
    "steps": "steps",
    "loss_first": "first loss",
    "loss_last": "last loss",
    "eval_loss_first": "first eval loss",
    "eval_loss": "last eval loss",
    "reward_first": "first reward",
    "reward_last": "last reward",
    "eval_reward_first": "first eval",
    "eval_reward": "last eval",
    "eval_truncated_share_first": "first eval, truncated",
    "eval_truncated_share": "last eval, truncated",
    "failed_samples": "failed samples",
    "eval_failed_samples": "failed in last eval",
    "failed_requests": "failed requests",
    "dropped_prompts": "dropped prompts",
    "eval_trained_problems": "eval problems trained on",
    "step_s": "step",
    "logprob_s": "log-probs",
    "tokens_per_s": "tokens/s",
    "peak_vram_bytes": "peak VRAM",
    "estimated_vram_bytes": "estimate",
    "logprob_gap_max": "largest gap",
    "fallbacks": "fallbacks",
    "latency_p50_s": "latency p50",
    "latency_p99_s": "latency p99",
    "ttft_p50_s": "first token p50",
    "tpot_p50_s": "next token p50",
    "output_tokens_per_s_per_gpu": "tokens/s a GPU",
    "gpu_hours": "GPU-hours",
    "disk_bytes": "disk",
}
_MISHAPS = ("failed_samples", "eval_failed_samples", "failed_requests")  # no column shows that there were none


def used_figures(jobs: Sequence[Job]) -> dict[str, str]:
    def is_used(name: str) -> bool:
        return any(job.figures.get(name) not in (None, 0 if name in (*_MISHAPS, "gpu_hours") else None) for job in jobs)

    names = list(HEADINGS)
    place = names.index("eval_reward") + 1
    names[place:place] = dict.fromkeys(name for job in jobs for name in _own_figures(job))
    return {name: HEADINGS.get(name) or _heading(name) for name in names if is_used(name)}


def _own_figures(job: Job) -> list[str]:
    """Names the figures of a job's held-out sets and sources."""
    return [name for name in job.figures if "/" in name]


def _heading(metric: str) -> str:
    kind, *names = metric.removesuffix("/reward_mean").replace("/pass_at_", "/pass@").split("/")
    return f"last {'eval' if kind == 'eval' else 'reward'}, {' '.join(names)}"


def cell(job: Job, figure: str) -> str:
    if (value := job.figures.get(figure)) is None:
        return ""
    if "_share" in figure:
        return f"{value:.1%}"
    planned = planned_steps(job.run.spec.settings) if job.run and figure == "steps" else None
    return f"{value:,}/{planned:,}" if isinstance(planned, int) else amount(figure, value)


def row(job: Job) -> dict[str, Any]:
    scenario = (job.run.spec.name or job.run.spec.scenario) if job.run else ""
    named = {"id": job.id, "key": job.key, "scenario": scenario, "label": job.label, "state": job.state}
    named |= {"user": " ".join(job.use.users) if job.use else ""}
    return (
        named
        | {name: job.figures.get(name) for name in (*HEADINGS, *_own_figures(job))}
        | {"note": job.note, "lineage": job.lineage, "symptoms": in_words(job.symptoms)}
    )


def as_csv(jobs: Sequence[Job]) -> str:
    """Formats the table of jobs as CSV, with a column for each setting."""
    rows = [row(job) | {f"settings.{k}": v for k, v in flatten(job.settings or {}).items()} for job in jobs]
    writer = csv.DictWriter(text := io.StringIO(), list({name: None for each in rows for name in each}))
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in each.items()} for each in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Escapes a cell that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    value = value.replace("\0", " ")
    return f"'{value}" if value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@")) else value
