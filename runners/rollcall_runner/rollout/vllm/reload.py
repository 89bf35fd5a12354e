"""Runs inside vLLM's worker: one sync through vLLM's layerwise reload, which repacks weights as its kernels want them.

A bare `load_weights` would write the checkpoint's layout over repacked experts, on some back ends without an error.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


class Reloader:
    def __init__(self, model: Any, config: Any) -> None:
        self._model, self._config = model, config
        self._known: set[str] = set()  # names that vLLM has been seen to take
        self._stale: set[str] | None = None  # parameters that the sync under way has yet to write

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Loads a part of the weights. Their memory may be reused as soon as this process's copies have ended."""
        if self._stale is None:
            self._stale = {name for name, _ in self._model.named_parameters()}
            initialize_layerwise_reload(self._model)
        weights = list(weights)
        if all(name in self._known for name, _ in weights):
            self._load(weights)
            return
        # vLLM skips some names in silence, and reports only parameters. So each name goes alone the first time.
        for name, tensor in weights:
            may_be_elsewhere = self._config.parallel_config.enable_expert_parallel and ".experts." in name
            if not self._load([(name, tensor)]) and not may_be_elsewhere:
                raise ValueError(f"vLLM did not take {name}, so it builds another model than the trainer.")
            self._known.add(name)

    def finish(self) -> None:
        stale, self._stale = self._stale, None
        finalize_layerwise_reload(self._model, self._config.model_config)
        if stale:
            raise ValueError(f"the sync wrote nothing to vLLM's {min(stale)}, so that is not the trainer's model.")
        if self._config.model_config.hf_config.tie_word_embeddings:  # a reload misses a CPU's packed copy of the head
            self._model.lm_head.quant_method.process_weights_after_loading(self._model.lm_head)

    def _load(self, weights: list[tuple[str, torch.Tensor]]) -> set[str]:
        """Passes copies, made one at a time, since vLLM holds a tensor until the rest of its layer has come."""
        assert self._stale is not None
        written = set(self._model.load_weights((name, tensor.clone()) for name, tensor in weights))
        self._stale -= written
        return written
