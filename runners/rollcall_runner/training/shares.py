"""Deals a step's samples out to the data-parallel replicas, in micro-batches of about equal size."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from rollcall.spec.algorithms import Objective
from rollcall.spec.settings import RlSettings
from rollcall_runner.training.loss import with_loss_weights
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.shared_prompts import Siblings, siblings_among

Bins = list[list[Sample]]  # the samples of each micro-batch
_MICRO_BATCH_COST = 512  # in tokens: each one launches all kernels, and adds to every gradient


class Share(NamedTuple):
    """Holds what one replica works on in a step."""

    updates: list[Bins]  # one for each global batch that has a gradient
    forward_only: Bins  # samples without a gradient, whose log-probs are still logged


def deal(samples: list[Sample], settings: RlSettings, replicas: int, longest_shared: float = 0) -> list[Share]:
    objective, size = Objective.of(settings), settings.global_batch_size
    most = settings.max_tokens_per_gpu * settings.cp
    batches = [with_loss_weights(objective, samples[start : start + size]) for start in range(0, len(samples), size)]

    def has_gradient(sample: Sample) -> bool:
        return bool(sample.loss_weight and (sample.advantage or objective.is_regularised))

    def packed(members: Iterable[Sample]) -> Bins:
        return balance(list(members), most, replicas, longest_shared)

    updates = [packed(filter(has_gradient, batch)) for batch in batches]
    idle = packed(sample for batch in batches for sample in batch if not has_gradient(sample))
    return [Share([bins[n::replicas] for bins in updates if bins], idle[n::replicas]) for n in range(replicas)]


def balance(samples: list[Sample], max_tokens: int, replicas: int, longest_shared: float = 0) -> Bins:
    """Packs samples into even bins, the same number for each replica. Some bins may be empty.

    A bin holds its siblings' prompt once. Cutting siblings apart repeats it, but may fill bins and replicas better,
    so a few cuts are tried.
    """
    everyone = siblings_among(samples, longest_shared)

    def rests(siblings: Siblings) -> list[int]:
        return [samples[number].input_length - siblings.shared for number in siblings.members]

    def cut(siblings: Siblings, parts: int) -> list[Siblings]:
        if not siblings.shared:
            return [siblings]
        bins = _even_bins(rests(siblings), max_tokens - siblings.shared, parts)
        return [Siblings(siblings.shared, [siblings.members[place] for place in its]) for its in bins if its]

    def packing(parts: int) -> tuple[int, Bins]:
        pieces = [piece for siblings in everyone for piece in cut(siblings, parts)]
        sizes = [piece.shared + sum(rests(piece)) for piece in pieces]
        bins = _even_bins(sizes, max_tokens, replicas)
        totals = [_MICRO_BATCH_COST + sum(sizes[place] for place in its) for its in bins]
        cost = sum(max(totals[start : start + replicas]) for start in range(0, len(bins), replicas))
        return cost, [[samples[number] for place in its for number in pieces[place].members] for its in bins]

    most = max((len(siblings.members) for siblings in everyone), default=1)
    tried = {min(parts, most) for parts in (replicas, *(2**power for power in range(most.bit_length() + 1)))}
    return min(map(packing, sorted(tried)), key=lambda found: found[0])[1]


def _even_bins(sizes: list[int], room: int, multiple: int) -> list[list[int]]:
    """Packs the places of `sizes` into the fewest even bins whose number is a `multiple`."""
    largest_first = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    count = multiple * math.ceil(min(sum(sizes) / max(room, 1), len(sizes)) / multiple)
    while True:
        bins: list[list[int]] = [[] for _ in range(count)]
        totals = [(0, index) for index in range(count)]
        for place in largest_first:
            total, index = totals[0]
            if total and total + sizes[place] > room:
                break
            bins[index].append(place)
            heapq.heapreplace(totals, (total + sizes[place], index))
        else:
            return bins
        count += multiple
