"""What TRL, verl, slime and vime call our settings, so that such a key can be answered with ours."""

from __future__ import annotations

from collections.abc import Collection

_OURS = {
    "lr": "learning-rate",
    "steps": "max-steps num-rollout total-training-steps",
    "epochs": "num-train-epochs total-epochs num-epoch",
    "prompts-per-step": "rollout-batch-size train-batch-size",
    "samples-per-prompt": "num-generations n-samples-per-prompt group-size n",
    "max-response-len": "max-completion-length rollout-max-response-len max-new-tokens max-tokens",
    "kl-coef": "beta kl-loss-coef",
    "clip-low": "epsilon eps-clip clip-ratio-low",
    "clip-high": "epsilon-high eps-clip-high clip-ratio-high",
    "dual-clip": "clip-ratio-c eps-clip-c",
    "mask-truncated": "mask-truncated-completions ignore-no-eos",
    "resample-on": "filter-groups-metric",
    "lr-schedule": "lr-scheduler lr-scheduler-type lr-decay-style lr-warmup-steps lr-warmup-iters warmup-steps",
    "adam-betas": "betas adam-beta1 adam-beta2",
    "model-config": "override-config hf-overrides",
    "recompute": "gradient-checkpointing",
    "save-interval": "save-steps save-freq",
    "data": "dataset train-dataset prompt-data",
    "reward": "reward-funcs rm-type custom-rm-path",
    "rewards": "reward-weights",
    "reward-args": "reward-kwargs",
    "prompt-key": "input-key",
    "answer-key": "label-key",
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "ep": "expert-model-parallel-size",
    "rollout-tp": "rollout-num-gpus-per-engine",
    "rollout-gpus": "rollout-num-gpus",
}


def our_name(theirs: str, choices: Collection[str]) -> str | None:
    plain = theirs.lower().replace("_", "-").lstrip("-")
    return next((ours for ours, others in _OURS.items() if ours in choices and plain in others.split()), None)
