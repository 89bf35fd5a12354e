"""Trajectories, and the packed micro-batches that the model takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Trajectory:
    prompt_ids: list[int]
    response_ids: list[int]
    rollout_logprobs: list[float]
    advantage: float

    def __len__(self) -> int:
        """Tokens that go into the model: the last one is only a target."""
        return len(self.prompt_ids) + len(self.response_ids) - 1


@dataclass
class MicroBatch:
    """Sequences end to end. All but `tokens` and `lengths` have one element for each response token."""

    tokens: torch.Tensor
    lengths: list[int]
    rows: torch.Tensor  # the position whose hidden state predicts the target
    targets: torch.Tensor
    advantages: torch.Tensor
    rollout_logprobs: torch.Tensor
    old_logprobs: torch.Tensor | None = None  # None while the weights are those that generated it

    @classmethod
    def of(cls, trajectories: list[Trajectory], device: torch.device) -> MicroBatch:
        def joined(parts: Iterable[Iterable[float]], dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(list(itertools.chain.from_iterable(parts)), dtype=dtype, device=device)

        lengths = [len(each) for each in trajectories]
        ends = zip(itertools.accumulate(lengths), trajectories, strict=True)
        return cls(
            tokens=joined((each.prompt_ids + each.response_ids[:-1] for each in trajectories), torch.long),
            lengths=lengths,
            rows=joined((range(end - len(each.response_ids), end) for end, each in ends), torch.long),
            targets=joined((each.response_ids for each in trajectories), torch.long),
            advantages=joined(([each.advantage] * len(each.response_ids) for each in trajectories), torch.float32),
            rollout_logprobs=joined((each.rollout_logprobs for each in trajectories), torch.float32),
        )


def pack(trajectories: list[Trajectory], max_tokens: int, device: torch.device) -> list[MicroBatch]:
    """First fit, longest first."""
    bins: list[list[Trajectory]] = []
    room: list[int] = []
    for trajectory in sorted(trajectories, key=len, reverse=True):
        index = next((i for i, free in enumerate(room) if free >= len(trajectory)), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(max_tokens)
        bins[index].append(trajectory)
        room[index] -= len(trajectory)
    return [MicroBatch.of(each, device) for each in bins]
