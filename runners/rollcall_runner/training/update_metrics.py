"""Measures a step's entropy, clipping and importance ratios. Nothing waits for the GPU until the step is over."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from rollcall.spec.algorithms import Objective
from rollcall_kernels.grpo import LARGEST_LOG_RATIO
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.loss import importance_weights, is_clipped, ratios, token_advantages

ENTROPY_TOKENS = 256  # of a micro-batch; all of them would cost the native path several passes over the logits
Readings = dict[str, list[list[float]]]  # for each micro-batch, a largest value or else a sum and its count


def entropy_rows(batch: MicroBatch) -> torch.Tensor:
    """Picks evenly spread tokens, each from the middle of its stretch, since first and last tokens are untypical."""
    count = min(tokens := len(batch.targets), ENTROPY_TOKENS)
    return torch.arange(1, 2 * count, 2, device=batch.targets.device) * tokens // (2 * count or 1)


class Tally:
    """Collects one rank's readings."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._readings: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add_entropy(self, batch: MicroBatch, entropy: torch.Tensor) -> None:
        """Takes the entropy at `entropy_rows`, which stands for the whole micro-batch's."""
        self._add_mean("train/entropy", entropy.mean().expand(len(batch.targets)))

    def add_old(self, batch: MicroBatch, old: torch.Tensor) -> None:
        """Takes a micro-batch's log-probs from before the step's updates."""
        log_ratio = old - batch.rollout_logprobs
        known = log_ratio.nan_to_num(-math.inf)  # the engine is not asked about every sample
        self._readings["train/rollout_ratio_max"].append(known.max().clamp(max=LARGEST_LOG_RATIO).exp()[None])
        if correction := self._objective.correction:
            ratio = log_ratio.exp()
            self._add_mean("train/rollout_capped_share", importance_weights(correction, ratio) != ratio)

    def add_update(self, batch: MicroBatch, logprobs: torch.Tensor, old: torch.Tensor) -> None:
        ratio, advantages = ratios(self._objective, logprobs, old, batch), token_advantages(self._objective, old, batch)
        self._readings["train/ratio_max"].append(ratio.max()[None])
        counts = torch.stack([is_clipped(self._objective, ratio, advantages), advantages != 0])
        self._readings["train/clipped_share"].append(counts.sum(1))

    def take(self) -> Readings:
        readings, self._readings = self._readings, defaultdict(list)
        return {name: torch.stack(each).tolist() for name, each in readings.items()}

    def _add_mean(self, name: str, values: torch.Tensor) -> None:
        total = values.sum(dtype=torch.float32)
        self._readings[name].append(torch.stack([total, torch.full_like(total, len(values))]))


def tallied_metrics(ranks: Sequence[Readings]) -> dict[str, float]:
    metrics = {"train/clipped_share": 0.0, "train/ratio_max": 1.0}  # for a step without an update
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        rows = [row for rank in ranks for row in rank.get(name, ())]
        if name.endswith("_max"):
            metrics[name] = max(largest for (largest,) in rows)
        else:
            metrics[name] = sum(total for total, _ in rows) / (sum(count for _, count in rows) or 1)
    return metrics
