"""Simulated runs, healthy and sick, whose noise comes from drawing prompts and samples as a job does."""

import numpy as np
from scipy.special import expit, logit
from tests.support.runs import noise, step_rows

from rollcall.fit.symptoms import Watch
from rollcall.spec import JobSpec

ONSET = 41  # the first sick step, counted from 1
AILMENTS = {
    "reward-collapsed": {"rollout/reward_mean": 0.0},
    "no-updates": {"train/grad_norm": 0.0, "train/updates": 0, "rollout/tied_groups": 8},
    "replies-cut": {"rollout/truncated_share": 1.0},
    "rewards-failing": {"rollout/reward_failures": 32, "rollout/failed_share": 0.5},
    "logprob-gap-growing": {"train/rollout_logprob_abs_diff": 0.09},
}


def ailing(symptom, steps, first, last=None):
    """Returns a run's rows, with one symptom at its plainest from step `first` to `last`, counted from 1."""
    rows = step_rows(steps)
    return [row | (AILMENTS[symptom] if first <= row["step"] + 1 <= (last or steps) else {}) for row in rows]


def simulated(
    rng,
    steps,
    prompts=8,
    samples=8,
    accuracy=(0.3, 0.7),
    drift=0.15,
    cut=0.2,
    failing=0.005,
    gap=0.02,
    gap_noise=0.15,
    scale=(0, 1),
    sick=None,
    onset=ONSET,
):
    """Returns a spec and its rows. Prompts differ in difficulty and length, and all samples of one fail together.

    The median prompt's `accuracy` rises from the first figure to the second, and wanders by `drift` in logits. `sick`
    replaces some of the arguments from `onset` on.
    """

    def by_step(name, healthy):
        return np.where(np.arange(1, steps + 1) >= onset, (sick or {}).get(name, healthy), healthy)

    def drawn(level, wander=0.0):
        logits = (logit(level) + wander)[:, None] + rng.normal(0, 1.5, (steps, prompts))
        return rng.binomial(samples, expit(logits))

    first, last = accuracy
    level = by_step("accuracy", last + (first - last) * np.exp(-np.arange(steps) / 50))
    right = drawn(level, noise(rng, steps, drift, 0.9))
    tied = ((right == 0) | (right == samples)).sum(1)
    columns = {
        "rollout/reward_mean": scale[0] + (scale[1] - scale[0]) * right.mean(1) / samples,
        "rollout/reward_min": np.where((right == samples).all(1), scale[1], scale[0]),
        "rollout/tied_groups": tied,
        "train/grad_norm": 0.5 * (tied < prompts),
        "rollout/truncated_share": drawn(by_step("cut", cut)).mean(1) / samples,
        "rollout/reward_failures": samples * rng.binomial(prompts, by_step("failing", failing)),
        "train/rollout_logprob_abs_diff": by_step("gap", gap) * np.exp(noise(rng, steps, gap_noise, 0.3)),
    }
    lines = zip(*(column.tolist() for column in columns.values()), strict=True)
    rows = [{"step": step} | dict(zip(columns, line, strict=True)) for step, line in enumerate(lines)]
    settings = {"steps": steps, "prompts-per-step": prompts, "samples-per-prompt": samples}
    return JobSpec("job", "key", "rl", "model", "bf16", "vllm", 1, 1, settings), rows


HEALTHY = {
    "8 × 8 samples, from 30% to 70% right": {},
    "64 × 8 samples": {"prompts": 64},
    "2 × 4 samples": {"prompts": 2, "samples": 4},
    "stays at 3% right, 24 × 6 samples": {"prompts": 24, "samples": 6, "accuracy": (0.03, 0.03)},
    "stays at 0.5% right": {"accuracy": (0.005, 0.005)},
    "reaches 97% right, 3 × 8 samples": {"prompts": 3, "accuracy": (0.4, 0.97)},
    "rewards of -1 and 1, around 0, 64 × 8 samples": {"scale": (-1, 1), "prompts": 64, "accuracy": (0.5, 0.5)},
    "rewards of -200 and -100": {"scale": (-200, -100)},
    "60% of replies cut, 2% of prompts failing": {"cut": 0.6, "failing": 0.02},
    "a gap of 0.06": {"gap": 0.06},
}
SICK = {
    "falls to 5% right": ("reward-collapsed", {"sick": {"accuracy": 0.05}}),
    "the same, with rewards of -1 and 1": ("reward-collapsed", {"scale": (-1, 1), "sick": {"accuracy": 0.05}}),
    "falls to 0 at step 6": ("reward-collapsed", {"sick": {"accuracy": 0.0}, "onset": 6}),
    "falls from 3% to 0, 24 × 6 samples": (
        "reward-collapsed",
        {"prompts": 24, "samples": 6, "accuracy": (0.03, 0.03), "sick": {"accuracy": 0.0}},
    ),
    "every reply is right": ("no-updates", {"sick": {"accuracy": 1.0}}),
    "99% of replies cut": ("replies-cut", {"sick": {"cut": 0.99}}),
    "half of the prompts fail": ("rewards-failing", {"sick": {"failing": 0.5}}),
    "15% of the prompts fail": ("rewards-failing", {"sick": {"failing": 0.15}}),
    "the gap goes from 0.02 to 0.08": ("logprob-gap-growing", {"sick": {"gap": 0.08}}),
}


def noticed(spec, rows, symptom):
    """Returns the step at which a symptom is first named, and the first step that is given for it."""
    watch = Watch(spec)
    for row in rows:
        watch.add(row)
        if found := [each for each in watch.episodes if each.symptom == symptom]:
            return row["step"] + 1, found[0].first_step
    return None
