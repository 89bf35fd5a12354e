"""Packs samples into the micro-batches that the model takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from rollcall_runner.training.sample import Sample

_FILLER = Sample.of_reply([0], [0], [0.0], advantage=0.0)


@dataclass
class MicroBatch:
    """Holds packed sequences. The tensors from `rows` on have one element for each trained token."""

    tokens: torch.Tensor
    lengths: list[int]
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
    def of(cls, samples: list[Sample], device: torch.device, multiple: int = 1) -> MicroBatch:
        """Packs samples. One more sequence pads the tokens to a `multiple`, for sequence parallelism to split."""

        # NumPy reads the lists, since the GPU waits for this, and PyTorch reads a list several times more slowly.
        def joined(parts: Iterable[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(list(parts))).to(device)

        def repeated(values: Iterable[float], dtype: type) -> torch.Tensor:
            return joined(np.full(len(its), value, dtype) for value, its in zip(values, rows, strict=True))

        members = samples or [_FILLER]
        lengths = [each.input_length for each in members]
        padding = -sum(lengths) % multiple
        ids = [np.array(each.prompt_ids + each.response_ids, np.int64) for each in members]
        rows = [each.generated_positions + len(each.prompt_ids) - 1 for each in members]
        logprobs = (each.logprobs or np.full(each.generated_length, np.nan) for each in members)
        routes = [each.routes for each in members if each.routes is not None]
        return cls(
            tokens=joined([*(its[:-1] for its in ids), np.zeros(padding, np.int64)]),
            lengths=lengths + [padding] * (padding > 0),
            routes=torch.cat([*routes, routes[0][:1].expand(padding, -1, -1)]).to(device) if routes else None,
            is_filler=not samples,
            rows=joined(its + start for its, start in zip(rows, itertools.accumulate([0, *lengths]), strict=False)),
            sequences=repeated(range(len(members)), np.int64),
            targets=joined(tokens[its + 1] for tokens, its in zip(ids, rows, strict=True)),
            advantages=repeated((each.advantage for each in members), np.float32),
            weights=repeated((each.loss_weight for each in members), np.float32),
            rollout_logprobs=joined(np.asarray(its, np.float32) for its in logprobs),
        )
