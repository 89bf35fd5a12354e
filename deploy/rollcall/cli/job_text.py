"""Formats jobs' states, failures and results as plain text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rollcall.cli.columns import padded
from rollcall.cli.symptom_text import Symptoms
from rollcall.cluster.state.failures import failure_body
from rollcall.cluster.state.states import JobState, counts_text
from rollcall.cluster.state.store import Store
from rollcall.evidence.symptoms import in_words, is_sick
from rollcall.spec import State
from rollcall.spec.algorithms import supervised_loss
from rollcall.wording import inert, plural

_HEADINGS = ("JOB", "KEY", "SETTINGS", "STATE", "STEP", "REWARD", "LEFT", "SLURM", "NOTE")
_MOST_EXPLAINED = 5
_MOST_URGENT_FIRST: tuple[State, ...] = (
    *("failed", "lost", "blocked", "running", "unsubmitted"),
    *("pending", "cancelled", "private", "outdated", "succeeded", "outranked"),
)
_FIRST_AND_LAST = {"reward": "reward", "eval": "held-out reward", "loss": "loss", "eval_loss": "held-out loss"}
# What a reward's mean leaves out, or should.
_COUNTS = {
    "failed_samples": "failed samples",
    "eval_failed_samples": "failed held-out samples",
    "dropped_prompts": "long prompts dropped",
    "eval_trained_problems": "held-out problems trained on",
}


def tally(states: Sequence[JobState]) -> str:
    return f"{plural(len(states), 'job')}: {counts_text(Counter(state.state for state in states))}"


def title(state: JobState) -> str:
    return " ".join(filter(None, [state.job.id, state.job.key, state.job.label]))


def table(states: Sequence[JobState], symptoms: Symptoms, most: int | None = None) -> str:
    """Formats one row for each job. If there are more than `most`, it shows those that need attention."""

    def urgency(state: JobState) -> tuple[bool, bool, int]:
        return not state.failure, not is_sick(symptoms.of(state)), _MOST_URGENT_FIRST.index(state.state)

    shown = states
    if most is not None and len(states) > most:
        shown = sorted(states, key=urgency)[:most]
    lines = padded(_HEADINGS, (_cells(state, in_words(symptoms.of(state))) for state in shown))
    if len(shown) < len(states):
        lines.append(f"... and {len(states) - len(shown):,} more; `rollcall status --all` lists them")
    return inert("\n".join(lines))


def _cells(state: JobState, symptoms: str) -> tuple[str, ...]:
    job = state.job
    return (
        job.id,
        job.key,
        job.label,
        state.state,
        f"{state.step}/{job.steps}" if job.steps else str(state.step or ""),
        "" if state.reward is None else f"{state.reward:.3f}",
        state.time_left or "",
        state.slurm_id or "",
        _note(state, symptoms),
    )


def _counts(state: JobState) -> dict[str, int]:
    summary = state.summary or {}
    return {text: summary[key] for key, text in _COUNTS.items() if summary.get(key) and isinstance(summary[key], int)}


def _note(state: JobState, symptoms: str) -> str:
    note = state.failure.kind if state.failure else state.reason or ""
    note = "" if state.state in ("outdated", "unsubmitted") else note  # there is room for it below the table
    counts = (f"{text} {count:,}" for text, count in _counts(state).items())
    summary = state.summary or {}
    score = summary.get("eval_last") if state.job.steps == 0 else None
    held_out = f"held-out reward {score:.3f}" if isinstance(score, int | float) else ""
    losses = {"loss": summary.get("loss_last", state.loss), "held-out loss": summary.get("eval_loss_last")}
    of_sft = (f"{name} {value:.3f}" for name, value in losses.items() if isinstance(value, int | float))
    note = ", ".join(filter(None, [note, held_out, *of_sft, symptoms, *counts]))
    return f"{note} (gate skipped by {state.gate_skipped_by})".lstrip() if state.gate_skipped_by else note


def as_json(store: Store, state: JobState, symptoms: Symptoms) -> dict[str, Any]:
    job = state.job
    return {
        "id": job.id,
        "key": job.key,
        "label": job.label,
        "state": state.state,
        "step": state.step,
        "steps": job.steps,
        "reward": state.reward,
        "time_left": state.time_left,
        "reason": state.reason,
        "slurm_id": state.slurm_id,
        "failure": state.failure._asdict() if state.failure else None,
        "symptoms": [*map(vars, symptoms.of(state))],
        "summary": state.summary,
        "gate_skipped_by": state.gate_skipped_by,
        "folder": f"{store.root}/{job.id}",
    }


def outdated_text(states: Sequence[JobState]) -> str:
    return _reasons_text(states, "outdated", "`rollcall submit --rerun-outdated` runs these anew.")


def unsubmitted_text(states: Sequence[JobState]) -> str:
    return _reasons_text(states, "unsubmitted", "`rollcall submit` queues these again, once the cause is gone.")


def _reasons_text(states: Sequence[JobState], kind: State, advice: str) -> str:
    reasons = Counter(state.reason for state in states if state.state == kind)
    lines = [f"  {reason} ({plural(count, 'job')})" for reason, count in reasons.most_common(_MOST_EXPLAINED)]
    return inert("\n".join([f"{kind.capitalize()}:", *lines, advice])) if lines else ""


def failures_text(states: Sequence[JobState]) -> str:
    """Explains each distinct cause once, so that a thousand jobs with one fault read as one fault."""
    alike: dict[tuple[str, str], list[JobState]] = {}
    for state in states:
        if state.failure:
            alike.setdefault((state.failure.kind, state.failure.message), []).append(state)
    texts = [_failure_text(group) for group in list(alike.values())[:_MOST_EXPLAINED]]
    if len(alike) > _MOST_EXPLAINED:
        texts.append(f"{plural(len(alike) - _MOST_EXPLAINED, 'more cause')}; `rollcall status JOB` explains one job.")
    return "\n\n".join(texts)


def _failure_text(group: list[JobState]) -> str:
    first = group[0]
    assert first.failure
    others = f", and {plural(len(group) - 1, 'other job')} alike" if len(group) > 1 else ""
    if first.state == "blocked":
        return f"{title(first)} was not started{others}:\n{failure_body(first.failure)}"
    heading = f"{title(first)} {'was lost' if first.state == 'lost' else 'failed'} ({first.failure.kind}){others}:"
    return f"{heading}\n{failure_body(first.failure)}\n  The whole log: rollcall logs {first.job.id}"


def step_text(row: Mapping[str, Any], steps: int | None) -> str:
    total = str(steps or "?")
    parts = [f"step {row['step'] + 1:>{len(total)}}/{total}"]
    parts += [f"loss {loss:.4f}"] if (loss := supervised_loss(row)) is not None else []
    for name, key, form in (
        ("reward", "rollout/reward_mean", "{:.3f}"),
        ("length", "rollout/response_len_mean", "{:5.1f}"),
        ("grad norm", "train/grad_norm", "{:6.3f}"),
        ("log-prob gap", "train/rollout_logprob_abs_diff", "{:.4f}"),
        ("took", "perf/step_s", "{:.1f} s"),
        ("epoch", "rollout/epoch", "{:.2f}"),
        ("held-out before", "eval_initial/reward_mean", "{:.3f}"),
        ("held-out", "eval/reward_mean", "{:.3f}"),
        ("held-out loss before", "eval_initial/loss", "{:.4f}"),
        ("held-out loss", "eval/loss", "{:.4f}"),
    ):
        if isinstance(row.get(key), int | float):
            parts.append(f"{name} {form.format(row[key])}")
    return "  ".join(parts)


def result_text(store: Store, state: JobState) -> str:
    folder = store.run(state.job.id)
    summary = dict(state.summary or {})
    if "checkpoint" in summary:  # the run folder may have moved since
        summary["checkpoint"] = re.sub(
            rf"^.*/{state.job.id}(?=/)", lambda _: str(folder.root), str(summary["checkpoint"])
        )
    rows = {}
    for key, name in _FIRST_AND_LAST.items():
        if all(isinstance(summary.get(f"{key}_{end}"), int | float) for end in ("first", "last")):
            rows[name] = f"{summary.pop(f'{key}_first'):.3f} at first, {summary.pop(f'{key}_last'):.3f} at last"
    if summary.get("updates") == 0:
        summary["updates"] = "none, so the model is unchanged: each prompt's rewards all tied. Check the reward."
        summary["updates"] += " With `mask-truncated`, check too that some replies end."
    if isinstance(estimate := summary.get("peak_vram_estimate_bytes"), int | float):
        summary["peak_vram_estimate_bytes"] = f"{estimate / 2**30:.1f} GiB"
    names = _COUNTS | {
        "peak_vram_estimate_bytes": "estimated peak VRAM",
        "seconds": "seconds, last attempt",
        "logp_backend": "log-prob back end",
        "logprob_gap_max": "largest log-prob gap",
    }
    for key, value in sorted(summary.items(), key=lambda item: item[0] == "checkpoint"):
        rows[names.get(key, key.replace("_", " "))] = f"{value:.6g}" if isinstance(value, float) else str(value)
    rows["run folder"] = str(folder.root)
    width = max(map(len, rows))
    heading = f"{title(state)} {'succeeded' if state.state == 'succeeded' else 'is outdated'}:"
    return inert("\n".join([heading, *(f"  {name:{width}}  {text}" for name, text in rows.items())]))
