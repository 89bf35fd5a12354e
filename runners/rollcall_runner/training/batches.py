"""Packs samples into the micro-batches that the model takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rollcall_runner.training.sample import Sample
from rollcall_runner.training.shared_prompts import siblings_among

_FILLER = Sample.of_reply([0], [0], [0.0], advantage=0.0)


class _Run(NamedTuple):
    """Names a part of a sample's input tokens."""

    member: int
    start: int
    stop: int


@dataclass
class MicroBatch:
    """Holds runs of tokens: the shared prompts, what follows each of them, and then whole samples.

    A token attends to those before it in its run, and to the shared prompt that the run follows. The tensors from
    `rows` on have one element for each trained token, in the order of the samples.
    """

    tokens: torch.Tensor
    positions: torch.Tensor  # of each token in its sample
    lengths: list[int]  # of the runs
    readers: list[int]  # for each shared prompt, how many tokens follow it
    routes: torch.Tensor | None
    is_filler: bool  # it only keeps this rank in step with the others
    rows: torch.Tensor  # the position whose hidden state predicts the target
    sequences: torch.Tensor  # the number of its sample
    targets: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    rollout_logprobs: torch.Tensor  # NaN where the engine was not asked
    old_logprobs: torch.Tensor | None = None  # None while the weights are those that generated it
    reference_logprobs: torch.Tensor | None = None

    @classmethod
    def of(
        cls, samples: list[Sample], device: torch.device, multiple: int = 1, longest_shared: float = 0
    ) -> MicroBatch:
        """Packs samples. One more run pads the tokens to a `multiple`, for sequence parallelism to split."""

        # NumPy reads the lists, since the GPU waits for this, and PyTorch reads a list several times more slowly.
        def joined(parts: Iterable[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(list(parts))).to(device)

        def repeated(values: Iterable[float], dtype: type) -> torch.Tensor:
            return joined(np.full(len(its), value, dtype) for value, its in zip(values, rows, strict=True))

        members = samples or [_FILLER]
        runs, readers = _runs(members, longest_shared)
        lengths = [run.stop - run.start for run in runs]
        padding = -sum(lengths) % multiple
        # A sample's last run holds all its rows, and a row there is the token's position plus this.
        shifts = {run.member: end - run.stop for run, end in zip(runs, np.cumsum(lengths), strict=True)}
        ids = [np.array(each.prompt_ids + each.response_ids, np.int64) for each in members]
        rows = [each.generated_positions + len(each.prompt_ids) - 1 for each in members]
        logprobs = (each.logprobs or np.full(each.generated_length, np.nan) for each in members)
        routes = [its[start:stop] for member, start, stop in runs if (its := members[member].routes) is not None]
        return cls(
            tokens=joined([*(ids[member][start:stop] for member, start, stop in runs), np.zeros(padding, np.int64)]),
            positions=joined([*(np.arange(run.start, run.stop) for run in runs), np.arange(padding)]),
            readers=readers,
            lengths=lengths + [padding] * (padding > 0),
            routes=torch.cat([*routes, routes[0][:1].expand(padding, -1, -1)]).to(device) if routes else None,
            is_filler=not samples,
            rows=joined(its + shifts[member] for member, its in enumerate(rows)),
            sequences=repeated(range(len(members)), np.int64),
            targets=joined(tokens[its + 1] for tokens, its in zip(ids, rows, strict=True)),
            advantages=repeated((each.advantage for each in members), np.float32),
            weights=repeated((each.loss_weight for each in members), np.float32),
            rollout_logprobs=joined(np.asarray(its, np.float32) for its in logprobs),
        )


def _runs(samples: list[Sample], longest_shared: float) -> tuple[list[_Run], list[int]]:
    """Returns the runs in their order, and the number of readers of each shared prompt."""
    everyone = sorted(siblings_among(samples, longest_shared), key=lambda siblings: not siblings.shared)
    prompts = [_Run(members[0], 0, shared) for shared, members in everyone if shared]
    rests = [[_Run(each, shared, samples[each].input_length) for each in members] for shared, members in everyone]
    readers = [sum(run.stop - run.start for run in its) for its in rests[: len(prompts)]]
    return prompts + [run for its in rests for run in its], readers
