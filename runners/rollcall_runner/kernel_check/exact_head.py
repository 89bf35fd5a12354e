"""Computes the output layer in fp32 and plain PyTorch, as the reference for both log-prob paths."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rollcall.spec.algorithms import Objective
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.logprobs import head_weight, response_rows
from rollcall_runner.training.loss import policy_loss

_ELEMENTS_AT_ONCE = 2**24
_SKETCH_WIDTH = 4


class HeadResult(NamedTuple):
    logprobs: torch.Tensor
    hidden_grad: torch.Tensor  # of this rank's hidden states
    weight_grad: torch.Tensor  # the sketch of this rank's rows


def sketch(gradient: torch.Tensor) -> torch.Tensor:
    """Projects each row at random. The result is small, depends on every element, and keeps relative distances."""
    rows = gradient.reshape(-1, gradient.shape[-1])
    directions = _directions(rows.shape[1]).to(rows.device)
    return torch.cat([part.float() @ directions for part in rows.split(max(1, _ELEMENTS_AT_ONCE // rows.shape[1]))])


def exact_head(
    model: Any, states: torch.Tensor, batch: MicroBatch, objective: Objective, temperature: float, vocabulary: int
) -> HeadResult:
    """Computes reference log-probs and gradients, a slab of the vocabulary at a time to save memory."""
    group, weight = model.pg_collection.tp, head_weight(model).detach()
    states = states.detach().float().requires_grad_()
    rows = response_rows(model, states, batch)
    hidden, first_id = rows.detach(), group.rank() * len(weight)
    real_rows = max(0, min(len(weight), vocabulary - first_id))

    def slabs() -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Yields rows of the weight, their logits, and where the targets are among them."""
        width = max(1, _ELEMENTS_AT_ONCE // max(hidden.shape))
        for start in range(0, real_rows, width):
            span = slice(start, min(start + width, real_rows))
            ids = torch.arange(span.start, span.stop, device=hidden.device) + first_id
            yield span, hidden @ weight[span].float().T / temperature, batch.targets[:, None] == ids

    largest = hidden.new_full((len(hidden),), -torch.inf)
    for _, logits, _ in slabs():
        largest = torch.maximum(largest, logits.amax(1))
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    sums = hidden.new_zeros(3, len(hidden))
    for _, logits, is_target in slabs():
        shifted = logits - largest[:, None]
        mass = shifted.exp()
        sums += torch.stack([mass.sum(1), (mass * shifted).sum(1), (shifted * is_target).sum(1)])
    dist.all_reduce(sums, group=group)
    total, moment, target = sums
    logprobs, entropy = target - total.log(), total.log() - moment / total

    leaves = [each.clone().requires_grad_() for each in (logprobs, entropy)]
    loss = policy_loss(objective, leaves[0], leaves[1], batch)
    by_logprob, by_entropy = torch.autograd.grad(loss, leaves, materialize_grads=True)
    hidden_grad, weight_grad = torch.zeros_like(hidden), hidden.new_zeros(len(weight), _SKETCH_WIDTH)
    sketched_hidden = sketch(hidden)
    for span, logits, is_target in slabs():
        log_p = logits - largest[:, None] - total.log()[:, None]
        pull = log_p.exp() * (by_logprob[:, None] + by_entropy[:, None] * (log_p + entropy[:, None]))
        logit_grads = (by_logprob[:, None] * is_target - pull) / temperature
        hidden_grad += logit_grads @ weight[span].float()
        weight_grad[span] = logit_grads.T @ sketched_hidden
    return HeadResult(logprobs, torch.autograd.grad(rows, states, hidden_grad)[0], weight_grad)


@functools.cache
def _directions(width: int) -> torch.Tensor:
    return torch.randn(width, _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
