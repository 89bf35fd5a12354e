"""Computes log-probs the usual way: logits from a GEMM, then Megatron's vocabulary-parallel cross entropy."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region

_NO_PROBABILITY = -1e30  # finite, since the entropy multiplies it by zero


def native_logprobs(
    model: Any, logits: torch.Tensor, targets: torch.Tensor, vocabulary: int, with_entropy: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    group = model.pg_collection.tp
    logits = _without_padding(logits, vocabulary, group)
    entropy = _entropy(logits, group) if with_entropy else None  # first: the cross entropy overwrites fp32 logits
    return -model.compute_language_model_loss(targets[None], logits[:, None])[0], entropy


def native_entropy(model: Any, logits: torch.Tensor, vocabulary: int) -> torch.Tensor:
    group = model.pg_collection.tp
    return _entropy(_without_padding(logits, vocabulary, group), group)


def _without_padding(logits: torch.Tensor, vocabulary: int, group: Any) -> torch.Tensor:
    real = vocabulary - group.rank() * logits.shape[1]
    if real >= logits.shape[1]:
        return logits
    return logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= real, _NO_PROBABILITY)


def _entropy(logits: torch.Tensor, group: Any) -> torch.Tensor:
    largest = logits.detach().amax(-1, keepdim=True).float()
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    shifted = logits - largest
    mass = shifted.exp()
    total, moment = reduce_from_tensor_model_parallel_region(
        torch.stack([mass.sum(-1), (mass * shifted).sum(-1)]), group
    )
    return total.log() - moment / total
