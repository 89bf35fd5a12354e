"""Lists what TRL, verl, slime and vime call our settings, so that such a key can be answered with ours."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from rollcall.config.schema import settings_group

# These take their value as it is. A name with a dot holds only below that parent, and wins over the name alone.
_RENAMED = {
    "lr": "learning-rate",
    "steps": "max-steps num-rollout total-training-steps",
    "epochs": "num-train-epochs total-epochs num-epoch",
    "prompts-per-step": "rollout-batch-size train-batch-size",
    "samples-per-prompt": "num-generations n-samples-per-prompt group-size n",
    "max-prompt-len": "max-prompt-length rollout-max-prompt-len",
    "max-response-len": "max-completion-length max-response-length rollout-max-response-len max-new-tokens max-tokens",
    "temperature": "rollout-temperature",
    "kl-coef": "beta",
    "entropy-coef": "entropy-coeff",
    "max-grad-norm": "grad-clip clip-grad",
    "clip-low": "clip-ratio-low",
    "clip-high": "epsilon-high eps-clip-high clip-ratio-high",
    "dual-clip": "clip-ratio-c eps-clip-c",
    "mask-truncated": "mask-truncated-completions ignore-no-eos",
    "importance-cap": "rollout-is-threshold vllm-importance-sampling-clip-max",
    "resample-on": "filter-groups-metric filter-groups.metric",
    "lr-schedule": "lr-scheduler",
    "lr-schedule.warm-up": "lr-warmup-steps lr-warmup-iters warmup-steps",
    "adam-betas.first": "adam-beta1",
    "adam-betas.second": "adam-beta2",
    "model-config": "override-config hf-overrides",
    "chat-template-kwargs": "apply-chat-template-kwargs",
    "recompute": "gradient-checkpointing enable-gradient-checkpointing",
    "max-tokens-per-gpu": "ppo-max-token-len-per-gpu",
    "save-interval": "save-steps save-freq",
    "model": "model.path model-name-or-path hf-checkpoint",
    "data": "dataset train-dataset prompt-data",
    "data.path": "dataset-name",
    "data.subset": "dataset-config",
    "data.prompt-key": "input-key",
    "data.answer-key": "label-key",
    "data.shuffle": "shuffle-dataset",
    "eval.data": "eval-dataset eval-prompt-data",
    "eval.interval": "test-freq eval-steps eval-interval",
    "eval.before-training": "val-before-train eval-on-start",
    "eval.samples-per-prompt": "val-kwargs.n num-generations-eval",
    "eval.temperature": "val-kwargs.temperature",
    "eval.top-p": "val-kwargs.top-p",
    "eval.top-k": "val-kwargs.top-k",
    "reward": "rm-type custom-rm-path",
    "reward-args": "reward-kwargs",
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "ep": "expert-model-parallel-size",
    "cp": "context-parallel-size ulysses-sequence-parallel-size",
    "rollout-tp": "rollout-num-gpus-per-engine vllm-tensor-parallel-size rollout.tensor-model-parallel-size",
    "rollout-gpus": "rollout-num-gpus",
    "rollout.gpu-memory-utilization": "vllm-gpu-memory-utilization",
}
# With a new name alone, these would pass the check and train something else, or have no setting to go to.
_RETHOUGHT = {
    "ppo-mini-batch-size": "It counts prompts. Multiply it by `samples-per-prompt`, and set `global-batch-size`.",
    "per-device-train-batch-size gradient-accumulation-steps": (
        "Multiply the batch size, the accumulation steps and the GPUs. That is `global-batch-size`, and divided by "
        "`samples-per-prompt` it is `prompts-per-step`."
    ),
    "generation-batch-size": "It counts samples. Divide it by `samples-per-prompt`, and set `prompts-per-step`.",
    "steps-per-generation": "Remove it: a step has an update for each `global-batch-size` of its samples.",
    "num-iterations ppo-epochs": "Remove it: each sample is trained on once, as with a value of 1.",
    "epsilon eps-clip clip-ratio": "Set both `clip-low` and `clip-high` to it, unless you have a higher upper clip.",
    "reward-funcs reward-weights": (
        'Write `rewards: {"module:first": 1, "module:second": 1}`, with their weights. A list would be an axis.'
    ),
    "custom-reward-function custom-reward-function.path custom-reward-function.name": (
        "Write `reward: module:function`, as in `reward: gsm8k:compute_score` for gsm8k.py in the project."
    ),
    "train-files": "Set `data.path` to one file. Several go in `data.mix`, since a list would be an axis.",
    "val-files": "Set `eval.data.path` to one file. Several go in `eval.sets`, since a list would be an axis.",
    "filter-overlong-prompts truncation": "No prompt is cut. To leave long ones out, write `data.long-prompts: drop`.",
    "adv-estimator advantage-estimator loss-mode": "Set `algorithm`, such as `grpo`, `rloo` or `gspo`.",
    "loss-type": (
        "Remove it for `dapo`. For `grpo`, write `loss-averaging: sequence`; `dr-grpo` and `cispo` are an `algorithm`."
    ),
    "loss-agg-mode": "Remove it for `token-mean`. For `seq-mean-token-mean`, write `loss-averaging: sequence`.",
    "scale-rewards norm-adv-by-std-in-grpo": (
        "Remove it to divide by each group's deviation. `algorithm: dr-grpo` does not, nor by a reply's length."
    ),
    "importance-sampling-level": "Remove it for `token`. For `sequence`, write `algorithm: gspo`.",
    "use-kl-loss kl-loss-coef": "If `use_kl_loss` is true, set `kl-coef` to `kl_loss_coef`. Otherwise remove both.",
    "kl-loss-type": "Remove it: `kl-coef` takes the k3 estimate, which is `low_var_kl`.",
    "use-kl-in-reward kl-penalty kl-ctrl": "Remove it: rewards have no KL penalty. `kl-coef` adds one to the loss.",
    "lr-scheduler-type lr-decay-style warmup-style": (
        "Remove it for a constant rate. Otherwise write `lr-schedule: {decay: linear, steps: N}`, or `cosine`."
    ),
    "warmup-ratio lr-warmup-steps-ratio": "Multiply it by the steps, and set `lr-schedule.warm-up`.",
    "betas": "Write `adam-betas: {first: 0.9, second: 0.999}`, with your values.",
    "n-gpus-per-node nnodes actor-num-nodes actor-num-gpus-per-node": (
        "Set `gpus` to those of all nodes together. Several nodes need `multinode: true` in the entry."
    ),
    "ppo-micro-batch-size-per-gpu log-prob-micro-batch-size-per-gpu micro-batch-size use-dynamic-bsz "
    "use-dynamic-batch-size use-remove-padding": "Remove it: samples are packed, up to `max-tokens-per-gpu`.",
    "lora-rank lora-r lora-alpha use-peft peft-config": "Write `lora: {rank: 16, alpha: 32}`, with your values.",
    "target-modules lora-target-modules": "Remove it: `lora` adapts every projection of the attention and the MLPs.",
    "recompute-granularity": "For `full`, write `recompute: true`.",
    "optimizer-offload optimizer-cpu-offload": "To keep Adam's state on the host, write `optimizer: cpu-adam`.",
    "param-offload grad-offload": "Remove it: `rollout.offload` has the trainer and the engine take turns.",
    "use-vllm vllm-mode colocate rollout.name": (
        "Remove it: vLLM generates on the trainer's GPUs, or on `rollout-gpus` of its own."
    ),
    "actor-rollout-ref actor ref trainer": "Move its settings into the scenario, each on a line of its own.",
    "critic critic-warmup": "Remove it: there is no critic.",
    "reward-model reward-model-name-or-path": "Remove it: only a `reward` function scores, which may call a model.",
    "logger report-to project-name": "Remove it: the runner's `monitoring` names TensorBoard or W&B.",
    "output-dir default-local-dir experiment-name resume-mode resume-from-checkpoint": (
        "Remove it: a job saves to its own run folder, and resumes from there."
    ),
}
_OURS = {theirs: ours for ours, names in _RENAMED.items() for theirs in names.split()}
_ADVICE = {theirs: advice for names, advice in _RETHOUGHT.items() for theirs in names.split()}
_ABSENT = ("critic", "kl-ctrl", "reward-model")  # a key below one of these is not ours of the same name


def our_name(theirs: str, choices: Collection[str]) -> str | None:
    """Returns the choice that can take the key's place. None of `eval`'s can, since training's have the same names."""
    ours = _OURS.get(_known_part(theirs), "")
    return leaf if (leaf := ours.rpartition(".")[2]) in choices and not ours.startswith("eval.") else None


def advice_on(key: str, path: Sequence[object], near: str | None) -> str | None:
    """Says what to do with another trainer's key in an `rl` scenario, or with one of ours in the wrong place.

    `path` leads to the key's mapping. Where the guess `near` is right, there is nothing to add.
    """
    parent = next((step for step in reversed(path) if isinstance(step, str)), "")
    if tuple(path[1:3]) != ("scenarios", "rl") or parent not in ("rl", "search-space", "data", "eval", "rollout"):
        return None
    if (name := _known_part(f"{parent}.{key}")) in _ADVICE:
        return _ADVICE[name]
    outer, _, leaf = (_OURS.get(name) or _homes().get(name, "")).rpartition(".")
    if not leaf or (leaf == near and (outer != "eval" or parent == "eval")):
        return None
    return f"Write it as `{leaf}`, {f'under `{outer}`' if outer else 'directly in the scenario'}."


def _known_part(theirs: str) -> str:
    """Returns the longest end of a dotted name, as verl's are, that a table has; or else its last part."""
    parts = [part.lstrip("-+") for part in theirs.lower().replace("_", "-").split(".")[-8:]]
    ends = [".".join(parts[start:]) for start in range(len(parts))]
    known = [*(part for part in parts if part in _ABSENT), *(end for end in ends if end in _OURS or end in _ADVICE)]
    return known[0] if known else parts[-1]


@functools.cache
def _homes() -> dict[str, str]:
    """Maps each setting's own name to its whole one. The scenario's own wins, and then the first in the schema."""
    settings = settings_group("rl")["properties"]
    inner = [(leaf, f"{key}.{leaf}") for key, each in settings.items() for leaf in each.get("properties", ())]
    return dict(reversed(inner)) | {key: key for key in settings}
