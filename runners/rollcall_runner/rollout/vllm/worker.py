"""Runs inside vLLM's worker, as its `--worker-extension-cls`: takes new weights out of the shared bucket."""

from __future__ import annotations

import json
from typing import Any

from rollcall_runner.rollout.vllm.private import PrivateWorker
from rollcall_runner.rollout.weight_bucket import WeightBucket


class WeightReceiver(PrivateWorker):
    """Receives weights. vLLM mixes it into its worker, hence the prefix on each name. Arguments arrive as strings."""

    _rollcall_held: list[tuple[str, Any]]

    def rollcall_open_bucket(self: Any, handles: str) -> None:
        self._rollcall_bucket = WeightBucket.open(json.loads(handles)[self.rank])
        self._rollcall_held = []

    def rollcall_load_bucket(self: Any, layout: str) -> None:
        weights = self._rollcall_bucket.read(json.loads(layout))
        if self.device.type == "cpu":
            self._rollcall_held += [(name, tensor.clone()) for name, tensor in weights]
        else:
            self.model_runner.get_model().load_weights(weights)
            self._rollcall_bucket.wait()

    def rollcall_finish_loading(self: Any) -> None:
        """Ends a sync. The CPU back end repacks its weights, so it can only reload all of them at once."""
        if not self._rollcall_held:
            return
        held, self._rollcall_held = self._rollcall_held, []
        self.reload_weights(weights_iterator=iter(held))
        if self.model_config.hf_config.tie_word_embeddings:  # a reload misses the packed copy of a tied head
            head = self.model_runner.get_model().lm_head
            head.quant_method.process_weights_after_loading(head)
