"""Checks a weight sync where the step's own samples cannot, since older weights wrote them."""

from __future__ import annotations

import torch

from rollcall_runner.training.logprob_gap import check_gap
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer


def check_probes(trainer: Trainer, probes: list[Sample]) -> dict[str, float]:
    """Judges the log-prob gap of the first rank's `probes`, which the engines' current weights have just written."""
    if not (probes := trainer.team.from_rank(0, probes)):
        return {}
    size = max(1, trainer.settings.max_tokens_per_gpu // max(probe.input_length for probe in probes))
    ours = torch.cat([trainer.logprobs(probes[start : start + size]) for start in range(0, len(probes), size)])
    gap = float((ours - torch.tensor([logprob for probe in probes for logprob in probe.logprobs])).abs().mean())
    check_gap(gap, trainer.settings, trainer.updates_begun == 0)
    return {"train/probe_logprob_abs_diff": gap}
