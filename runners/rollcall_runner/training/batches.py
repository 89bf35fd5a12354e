"""Trajectories, and the packed micro-batches that the model takes."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Trajectory:
    prompt_ids: list[int]
    response_ids: list[int]
    rollout_logprobs: list[float]  # none, where the engine was not asked for them
    advantage: float
    routes: torch.Tensor | None = None  # the engine's experts for each input token: [tokens, layers, top k]
    weight: float = 0.0  # of each trained token in the loss
    own: list[int] | None = None  # the places in the response that the model wrote, where it did not write all

    @property
    def trained(self) -> Sequence[int]:
        """Places in the response. Only these have a log-prob, here and in `rollout_logprobs`."""
        return range(len(self.response_ids)) if self.own is None else self.own

    def __len__(self) -> int:
        """Tokens that go into the model: the last one is only a target."""
        return len(self.prompt_ids) + len(self.response_ids) - 1


_FILLER = Trajectory([0], [0], [0.0], advantage=0.0)


@dataclass
class MicroBatch:
    """Sequences end to end. The tensors from `rows` on have one element for each trained token."""

    tokens: torch.Tensor
    lengths: list[int]
    routes: torch.Tensor | None
    is_filler: bool  # it only keeps this rank in step with the others
    rows: torch.Tensor  # the position whose hidden state predicts the target
    sequences: torch.Tensor  # the number of its trajectory
    targets: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    rollout_logprobs: torch.Tensor  # NaN where the engine was not asked
    old_logprobs: torch.Tensor | None = None  # None while the weights are those that generated it
    reference_logprobs: torch.Tensor | None = None

    @classmethod
    def of(cls, trajectories: list[Trajectory], device: torch.device, multiple: int = 1) -> MicroBatch:
        """One more sequence pads the tokens to a `multiple`, for sequence parallelism to split."""

        # NumPy, since the card waits for this, and PyTorch reads a list several times more slowly.
        def joined(parts: Iterable[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(list(parts))).to(device)

        def repeated(values: Iterable[float], dtype: type) -> torch.Tensor:
            return joined(np.full(len(its), value, dtype) for value, its in zip(values, rows, strict=True))

        members = trajectories or [_FILLER]
        lengths = [len(each) for each in members]
        padding = -sum(lengths) % multiple
        ids = [np.array(each.prompt_ids + each.response_ids, np.int64) for each in members]
        rows = [np.fromiter(each.trained, np.int64) + len(each.prompt_ids) - 1 for each in members]
        logprobs = (each.rollout_logprobs or np.full(len(each.trained), np.nan) for each in members)
        routes = [each.routes for each in members if each.routes is not None]
        return cls(
            tokens=joined([*(its[:-1] for its in ids), np.zeros(padding, np.int64)]),
            lengths=lengths + [padding] * (padding > 0),
            routes=torch.cat([*routes, routes[0][:1].expand(padding, -1, -1)]).to(device) if routes else None,
            is_filler=not trajectories,
            rows=joined(its + start for its, start in zip(rows, itertools.accumulate([0, *lengths]), strict=False)),
            sequences=repeated(range(len(members)), np.int64),
            targets=joined(own[its + 1] for own, its in zip(ids, rows, strict=True)),
            advantages=repeated((each.advantage for each in members), np.float32),
            weights=repeated((each.weight for each in members), np.float32),
            rollout_logprobs=joined(np.asarray(its, np.float32) for its in logprobs),
        )


def balance(trajectories: list[Trajectory], max_tokens: int, ranks: int) -> list[list[Trajectory]]:
    """The fewest bins of about equal size that hold them, the same number for each rank. Some may be empty."""
    longest_first = sorted(trajectories, key=len, reverse=True)
    count = ranks * math.ceil(min(sum(map(len, trajectories)) / max_tokens, len(trajectories)) / ranks)
    while True:
        bins: list[list[Trajectory]] = [[] for _ in range(count)]
        sizes = [(0, index) for index in range(count)]
        for trajectory in longest_first:
            size, index = sizes[0]
            if size and size + len(trajectory) > max_tokens:
                break
            bins[index].append(trajectory)
            heapq.heapreplace(sizes, (size + len(trajectory), index))
        else:
            return bins
        count += ranks
