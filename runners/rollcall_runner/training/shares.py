"""Deals a step's samples out to the data-parallel replicas, in micro-batches of about equal size."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

from rollcall.spec.algorithms import Objective
from rollcall.spec.settings import RlSettings
from rollcall_runner.training.loss import with_loss_weights
from rollcall_runner.training.sample import Sample

Bins = list[list[Sample]]  # the samples of each micro-batch


class Share(NamedTuple):
    """Holds what one replica works on in a step."""

    updates: list[Bins]  # one for each global batch that has a gradient
    forward_only: Bins  # samples without a gradient, whose log-probs are still logged


def deal(samples: list[Sample], settings: RlSettings, replicas: int) -> list[Share]:
    objective, size, most = Objective.of(settings), settings.global_batch_size, settings.max_tokens_per_gpu
    batches = [with_loss_weights(objective, samples[start : start + size]) for start in range(0, len(samples), size)]

    def has_gradient(sample: Sample) -> bool:
        return bool(sample.advantage) or objective.is_regularised

    updates = [balance(list(filter(has_gradient, batch)), most, replicas) for batch in batches]
    idle = balance([sample for batch in batches for sample in batch if not has_gradient(sample)], most, replicas)
    return [Share([bins[n::replicas] for bins in updates if bins], idle[n::replicas]) for n in range(replicas)]


def balance(samples: list[Sample], max_tokens: int, replicas: int) -> Bins:
    """Packs samples into the fewest even bins, the same number for each replica. Some bins may be empty."""
    longest_first = sorted(samples, key=lambda sample: sample.input_length, reverse=True)
    tokens = sum(sample.input_length for sample in samples)
    count = replicas * math.ceil(min(tokens / max_tokens, len(samples)) / replicas)
    while True:
        bins: Bins = [[] for _ in range(count)]
        sizes = [(0, index) for index in range(count)]
        for sample in longest_first:
            size, index = sizes[0]
            if size and size + sample.input_length > max_tokens:
                break
            bins[index].append(sample)
            heapq.heapreplace(sizes, (size + sample.input_length, index))
        else:
            return bins
        count += replicas
