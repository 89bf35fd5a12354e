"""Finds the samples that begin alike, so that a micro-batch holds their prompt once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from rollcall_runner.training.sample import Sample

# Reading a shared prompt is a second pass of attention for each token after it, which a short prompt does not repay.
_SHORTEST_PROMPT, _LONGEST_REST_IN_PROMPTS = 64, 4
# vLLM's prefix cache holds whole blocks. It computes the rest of a prompt for each sample, and may route it otherwise.
_ROUTED_BLOCK = 64


class Siblings(NamedTuple):
    """Names samples whose first `shared` tokens give the same hidden states. A sample on its own shares none."""

    shared: int
    members: list[int]  # their places in the list that was searched


def siblings_among(samples: list[Sample], longest_shared: float) -> list[Siblings]:
    """Sorts all samples into siblings. One with more input tokens than `longest_shared` stays on its own.

    Siblings in a list are siblings in any part of it, so a micro-batch has the size that its dealer counted.
    """
    found: dict[Hashable, Siblings] = {}
    for number, sample in enumerate(samples):
        shared = _shareable(sample) if sample.input_length <= longest_shared else 0
        routes = None if sample.routes is None else sample.routes[:shared].numpy().tobytes()
        key = (tuple(sample.prompt_ids[:shared]), routes) if shared else number
        found.setdefault(key, Siblings(shared, [])).members.append(number)
    return [each if len(each.members) > 1 else each._replace(shared=0) for each in found.values()]


def _shareable(sample: Sample) -> int:
    shared = len(sample.prompt_ids) - 1  # the last token predicts the reply, so each sample keeps its own
    if sample.routes is not None:
        shared -= shared % _ROUTED_BLOCK
    pays = shared >= _SHORTEST_PROMPT and sample.input_length - shared <= _LONGEST_REST_IN_PROMPTS * shared
    return shared if pays else 0
