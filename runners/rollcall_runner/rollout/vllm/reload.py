"""Runs inside vLLM's worker: a sync through vLLM's layerwise reload, which repacks weights as its kernels want them.

A bare `load_weights` would write the checkpoint's layout over repacked experts, on some back ends without an error.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import layerwise

_PLAIN_METHODS = {"NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}


class Reloader:
    def __init__(self, model: Any, config: Any, trusts_plain_layers: bool = False) -> None:
        """A model of only plain layers may be written in place, once a first sync has shown that all are reached."""
        self._model, self._config = model, config
        methods = {type(getattr(layer, "quant_method", None)).__name__ for layer in model.modules()}
        self._is_plain, self._writes_in_place = trusts_plain_layers and methods <= _PLAIN_METHODS, False
        # A tied head is not among them, since its parameter is listed once, under the embedding.
        self._layers: dict[str, dict[str, torch.nn.Module]] = defaultdict(dict)  # by block and name
        for name, _ in model.named_parameters():
            owner = name.rpartition(".")[0]
            self._layers[_block_of(name)][owner] = model.get_submodule(owner)
        self._known: set[str] = set()  # names that vLLM has been seen to take
        self._blocks: list[str] = []  # those that the sync under way has begun

    def load(self, weights: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Loads a part of the weights. Their memory may be reused as soon as this process's copies have ended."""
        if self._writes_in_place:
            self._model.load_weights(weights)
            return
        for block, tensors in itertools.groupby(weights, lambda pair: _block_of(pair[0])):
            self._enter(block)
            self._load_checked(list(tensors))

    def finish(self) -> None:
        if self._writes_in_place:
            return
        stale = [name for block in self._layers.values() for name, layer in block.items() if _elements_held(layer) == 0]
        layerwise.finalize_layerwise_reload(self._model, self._config.model_config)
        self._blocks = []
        if stale:
            raise ValueError(f"the sync wrote nothing to vLLM's {stale[0]}, so that is not the trainer's model.")
        if self._config.model_config.hf_config.tie_word_embeddings:  # a reload misses a CPU's packed copy of the head
            head = getattr(self._model, "language_model", self._model).lm_head
            head.quant_method.process_weights_after_loading(head)
        if self._is_plain:
            self._writes_in_place = True
            torch.cuda.empty_cache()  # This sync's copies lay outside vLLM's share, and are not made again.

    def _enter(self, block: str) -> None:
        if not self._blocks:
            _drop_cpu_moe_kernels(self._model)
            layerwise.initialize_layerwise_reload(self._model)
        elif block == self._blocks[-1]:
            return
        elif block in self._blocks:
            raise ValueError(f"the sync came back to {block}, whose tensors must come together.")
        else:  # vLLM would hold each layer that it has padded until the end, and that may be all the experts
            for layer in filter(_elements_held, self._layers[self._blocks[-1]].values()):
                layerwise.finalize_layerwise_processing(layer, self._config.model_config)
        self._blocks.append(block)

    def _load_checked(self, weights: Sequence[tuple[str, torch.Tensor]]) -> None:
        if all(name in self._known for name, _ in weights):
            self._load(weights)
            return
        # vLLM skips some names in silence, and reports only its own. So each tensor's first load is alone.
        for name, tensor in weights:
            may_be_elsewhere = self._config.parallel_config.enable_expert_parallel and ".experts." in name
            if not self._load([(name, tensor)]) and not may_be_elsewhere:
                raise ValueError(f"vLLM did not take {name}, so it builds another model than the trainer.")
            self._known.add(name)

    def _load(self, weights: Sequence[tuple[str, torch.Tensor]]) -> set[str]:
        """Loads a copy of each tensor, since vLLM holds it until the rest of its layer has come."""
        return set(self._model.load_weights((name, tensor.clone()) for name, tensor in weights))


def _drop_cpu_moe_kernels(model: Any) -> None:
    """Drops the experts' CPU kernels, so that a reload builds them again. Only then does a newer vLLM pack weights."""
    if next(model.parameters()).is_cpu:
        for layer in model.modules():
            if hasattr(getattr(layer, "quant_method", None), "moe_kernel"):
                layer.quant_method.moe_kernel = None


def _block_of(name: str) -> str:
    """Names a tensor's decoder block, or else its module, without the prefix that vLLM may have changed."""
    return found[0] if (found := re.search(r"layers\.\d+", name)) else name.split(".")[-2]


def _elements_held(layer: torch.nn.Module) -> int | None:
    """Counts the elements that a layer has received but not yet loaded, or returns None once it is done."""
    state = layerwise.get_layerwise_info(layer)
    return state.load_numel if state.can_load() else None
