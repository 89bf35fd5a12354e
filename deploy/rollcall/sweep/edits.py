"""Says which edits a job's training can go on across, and which of them cannot change its result."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from rollcall.spec import JobSpec
from rollcall.spec.lineage import How, Link
from rollcall.spec.lookup import setting_of
from rollcall.sweep.axes import Settings, flatten
from rollcall.sweep.changes import Changes
from rollcall.sweep.identity import Identity
from rollcall.sweep.select import shown
from rollcall.sweep.sources import local_path

LENGTHS = frozenset(("steps", "epochs"))
# These decide when a job saves, evaluates or gives up, and how many calls it makes at once.
_WITHOUT_EFFECT = LENGTHS | {
    *("save-interval", "save-minutes", "keep-checkpoints", "eval.interval", "max-logprob-gap", "stop-on"),
    *("fixed-samples", "rollout.cache-salt"),
    *("reward-concurrency", "environment.concurrency", "tool-calls.concurrency"),
}
_TIMEOUTS = frozenset(("reward-timeout", "environment.timeout"))
# A checkpoint of version 1 or 2 loads only where these are as they were.
FIXED_IN_OLD_CHECKPOINTS = ("tp", "pp", "ep", "grad-dtype")
# Held-out scores from before an edit of these still compare with those after it.
_OF_TRAINING_ALONE = {
    *(*_WITHOUT_EFFECT, *_TIMEOUTS, *FIXED_IN_OLD_CHECKPOINTS, "on-failure", "seed", "from"),
    *("lr-schedule", "adam-betas", "dual-clip", "mask-truncated", "resample-on", "loss", "loss-args"),
    *("importance-correction", "importance-floor", "teacher"),
    *("reward", "rewards"),  # whether they score the held-out prompts too is judged by `_held_out`
    *("lr", "weight-decay", "max-grad-norm", "clip-low", "clip-high", "algorithm", "loss-averaging", "kl-coef"),
    *("entropy-coef", "importance-cap", "prompts-per-step", "samples-per-prompt", "global-batch-size", "overlap"),
    "max-staleness",
    *("resample-tied", "max-tokens-per-gpu", "recompute", "optimizer", "logp", "logp-strict", "data.shuffle"),
    *("gpus", "cpu-ranks", "cp", "rollout-gpus", "rollout-tp", "rollout.gpu-memory-utilization", "rollout.offload"),
}


def stated_settings(identity: Identity) -> Settings:
    """Returns the flat settings that are not at their default."""
    return flatten(identity.request["settings"])


def edited_settings(old: Settings, new: Settings) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def cannot_matter(old: JobSpec, new: JobSpec, names: Collection[str]) -> bool:
    """Says whether the new job would have made the old one's steps just as it did."""

    def is_idle(name: str) -> bool:
        if name in _TIMEOUTS:
            return (flatten(new.settings).get(name) or 0) >= (flatten(old.settings).get(name) or 0)
        return name == "on-failure"

    # A job that stops at the first failure has had none in the steps that it saved.
    return all(name in _WITHOUT_EFFECT or (old.rl.on_failure == "stop" and is_idle(name)) for name in names)


def reads_length(project: str, *files: str) -> bool:
    """Says whether a reward reads TRL's `trainer_state.max_steps`, so that more `steps` would change earlier scores."""
    paths = (local_path(Path(project), name) for name in files if name.endswith(".py"))
    return any(b"max_steps" in (text := path.read_bytes()) and b"trainer_state" in text for path in paths)


def has_room_for(old: JobSpec, new: JobSpec, step: int) -> bool:
    """Says whether the new job has at least `step` of the old one's steps. `epochs` leaves their number to the data."""
    if step > setting_of({"steps": step} | new.settings, "steps"):
        return False
    same_pace = old.rl.prompts_per_step == new.rl.prompts_per_step
    return not new.rl.epochs or bool(same_pace and old.rl.epochs and old.rl.epochs <= new.rl.epochs)


def link_to(how: How, old: JobSpec, step: int | None, new: JobSpec, changes: Changes) -> Link:
    names = edited_settings(*(stated_settings(Identity.of(spec)) for spec in (old, new)))
    then, now = flatten(old.settings), flatten(new.settings)
    words = [f"{name} {_shown(then.get(name))} → {_shown(now.get(name))}" for name in names if name != "from"]
    words += [f"{name} changed" for name in (*changes.inputs, *changes.code)]
    words += [f"{fault} (since corrected)" for fault in changes.faults]
    keeps = (
        not changes.faults
        and all({name, name.partition(".")[0]} & _OF_TRAINING_ALONE for name in names)
        and _held_out(old) == _held_out(new)
    )
    return Link(how, old.id, step, words, names, keeps)


def _held_out(spec: JobSpec) -> object:
    inputs = Identity.of(spec).inputs.items()
    weights = None if spec.rl.eval.reward else spec.settings.get("rewards")
    return (
        spec.provenance.get("eval_reward"),
        weights,
        {k: v for k, v in inputs if k.startswith(("eval", "chat-template"))},
    )


def _shown(value: object) -> str:
    return "none" if value is None else shown(value)
