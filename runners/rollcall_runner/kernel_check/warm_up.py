"""Compiles the trainer's kernels while the engine starts, by a pass over made-up samples that makes no update."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from rollcall.spec.algorithms import Objective
from rollcall_runner.kernel_check.fixed_samples import FixedSamples
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.logprobs import LogprobHead
from rollcall_runner.training.loss import with_loss_weights
from rollcall_runner.training.trainer import Trainer

# Of the largest micro-batch. A tiny one would not do: Inductor tunes its kernels for the first size that it sees, and
# the fused loss takes another path for few tokens.
_SHARE = 1 / 2
log = logging.getLogger(__name__)


def warm_up(trainer: Trainer, prompts: Sequence[Prompt]) -> None:
    """Makes the first step's calls with a head of its own, so the job's counters and readings stay. All ranks call."""
    started, settings, team = time.perf_counter(), trainer.settings, trainer.team
    count = math.ceil(settings.global_batch_size / (team.size // (settings.tp * settings.pp * settings.cp)))
    most = settings.max_tokens_per_gpu * settings.cp
    samples = FixedSamples(prompts, lambda _: [], count, settings.max_response_len, most).samples_for(_SHARE)
    batch = trainer.pack(with_loss_weights(Objective.of(settings), samples))
    head = LogprobHead(settings, trainer.policy.vocabulary, team.device)

    def loss(model: Any, hidden_states: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        if settings.loss:  # the user's function must not see made-up samples
            return head.logprobs(model, hidden_states, batch).mean()
        batch = dataclasses.replace(batch, reference_logprobs=batch.rollout_logprobs)
        return head.loss(model, hidden_states, batch)

    trainer.policy.run([dataclasses.replace(batch)], head.old_logprobs)  # as for samples without a gradient
    trainer.optimizer.zero_gradients()
    trainer.policy.run([batch], loss, trained=trainer.optimizer.wrapped)
    trainer.optimizer.zero_gradients()
    torch.cuda.empty_cache()
    log.info("Compiled the trainer's kernels on %d tokens in %.1f s", sum(batch.lengths), time.perf_counter() - started)
