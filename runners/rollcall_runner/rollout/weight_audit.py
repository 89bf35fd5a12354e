"""Checks that a weight sync has every tensor, since an engine would silently run on with a stale one."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch

from rollcall_runner.rollout.engine import NamedTensors
from rollcall_runner.runtime.errors import JobError


def complete_weights(weights: NamedTensors, expected: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
    missing = set(expected)
    for name, tensor in weights:
        if name not in missing:
            raise JobError(f"the weight sync sent {name}, which the engine does not have or already got.")
        missing.remove(name)
        yield name, tensor
    if missing:
        raise JobError(f"the weight sync left out {len(missing)} tensor(s): {', '.join(sorted(missing)[:5])}.")
