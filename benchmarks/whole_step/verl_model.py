"""Runs in verl's processes before they build a model. It offers packed attention from PyTorch's flash kernel."""

import functools
import sys
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

# verl 0.9.1 fails on a TRL as new as the other contender, whose value head only a critic would use.
sys.modules["trl"] = None  # type: ignore[assignment]


@functools.lru_cache(maxsize=1)  # All layers get the same tensor, so the host waits for the GPU once in a micro-batch.
def _sequences(positions: torch.Tensor) -> tuple[torch.Tensor, int]:
    (starts, _), (longest, _) = prepare_fa_kwargs_from_position_ids(positions)
    return starts, int(longest)


def _attend(_layer: Any, query: Any, key: Any, value: Any, _mask: Any, *, scaling: float, **given: Any) -> Any:
    starts, longest = _sequences(given["position_ids"])
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    output: Any = varlen_attn(query, key, value, starts, starts, longest, longest, scale=scaling, window_size=(-1, 0))
    return output.unsqueeze(0), None


AttentionInterface.register("packed", _attend)
