"""Patches what Megatron-core needs in order to run without CUDA. It is never used on a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.utils._device import _device_constructors


@functools.cache
def install() -> None:
    # `with torch.device(...)` must learn the true factories first, or transformers would load models half-initialised.
    _device_constructors()
    replacements: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", _nothing),
        (torch.cuda, "Stream", _NoStream),
        (torch.cuda, "current_stream", _NoStream),
        (torch.cuda, "stream", _no_context),
        (torch.distributed, "all_to_all_single", _with_listed_splits(torch.distributed.all_to_all_single)),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", _cuda_type_names(torch.Tensor.type)),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in ("empty", "zeros", "ones", "tensor")),
    ]
    from megatron.core.tensor_parallel import random

    replacements += [
        (random.CudaRNGStatesTracker, "fork", _no_context),
        (random, "_get_cuda_rng_state", _nothing),
        (random, "_set_cuda_rng_state", _nothing),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _no_context(*_: Any, **__: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


class _NoStream:
    __init__ = _nothing

    def __getattr__(self, name: str) -> Any:
        return MagicMock()


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*arguments: Any, **options: Any) -> torch.Tensor:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _with_listed_splits(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps all-to-all to take its splits as lists, which Megatron makes only when it copies them from a GPU."""

    def exchange(*arguments: Any, **options: Any) -> Any:
        return all_to_all(*arguments, **{k: v.tolist() if torch.is_tensor(v) else v for k, v in options.items()})

    return exchange


def _cuda_type_names(original: Callable[..., Any]) -> Callable[..., Any]:
    """Reports CUDA type names, since the optimizer sorts parameters by names such as "torch.cuda.FloatTensor"."""

    def tensor_type(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = original(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return tensor_type
