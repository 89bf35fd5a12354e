"""Computes the figures of a finished `rl` job that `status` and the report show."""

from __future__ import annotations

import statistics
from typing import Any

from rollcall.spec.eval_sets import Measure
from rollcall.spec.windows import level_window
from rollcall_runner.rl.step_log import reward_wait
from rollcall_runner.rl.workload import Workload


def summarize(rows: list[dict[str, Any]], work: Workload) -> dict[str, Any]:
    rewards = [row["rollout/reward_mean"] for row in rows]
    window = level_window(len(rows))
    evaluations = {"eval_first": rows[0].get("eval_initial/reward_mean"), "eval_last": rows[-1].get("eval/reward_mean")}
    counts = {
        "failed_samples": sum(row["rollout/reward_failures"] + row["rollout/environment_failures"] for row in rows),
        "eval_failed_samples": rows[-1].get("eval/failures"),
        "waited_for_the_reward": reward_wait(rows),
        "dropped_prompts": work.dropped_prompts,
        "eval_trained_problems": work.trained_problems,
    }
    return (
        {
            "steps": len(rows),
            "updates": sum(row["train/updates"] for row in rows),
            "reward_first": statistics.fmean(rewards[:window]),
            "reward_last": statistics.fmean(rewards[-window:]),
            "fallbacks": rows[-1]["train/rl_kernel_fallback_count"],
            "logprob_gap_max": max(row["train/rollout_logprob_abs_diff"] for row in rows),
        }
        | {name: value for name, value in evaluations.items() if value is not None}
        | {name: n for name, n in counts.items() if n}
        | {name: value for name, value in rows[-1].items() if _is_further_score(name)}
        | _by_source(rows, work)
        | _teacher_kl(rows)
    )


def summarize_evaluation(scores: dict[str, float], work: Workload) -> dict[str, Any]:
    """Summarises a job with `steps: 0`. It has no rows of metrics, so the summary holds all its scores."""
    counts = {"eval_failed_samples": scores["eval/failures"], "eval_trained_problems": work.trained_problems}
    return {"steps": 0, "eval_last": scores["eval/reward_mean"]} | {k: n for k, n in counts.items() if n} | scores


def _teacher_kl(rows: list[dict[str, Any]]) -> dict[str, float]:
    if not (values := [row["train/teacher_kl"] for row in rows if "train/teacher_kl" in row]):
        return {}
    window = level_window(len(values))
    return {
        "teacher_kl_first": statistics.fmean(values[:window]),
        "teacher_kl_last": statistics.fmean(values[-window:]),
    }


def _is_further_score(metric: str) -> bool:
    """Says whether it is a named set's reward after training, or a pass@k."""
    return metric.startswith("eval/") and Measure.of(metric) not in (None, Measure())


def _by_source(rows: list[dict[str, Any]], work: Workload) -> dict[str, float]:
    """Averages each source's reward over the last fifth of the steps that have one."""
    names = (f"rollout/{part.source.name}/reward_mean" for part in work.prompts.parts)
    rewards = {name: [row[name] for row in rows if name in row] for name in names}
    return {name: statistics.fmean(each[-level_window(len(each)) :]) for name, each in rewards.items() if each}
