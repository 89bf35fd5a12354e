"""Runs inside vLLM's worker, as its `--worker-extension-cls`: takes new weights out of the shared bucket."""

from __future__ import annotations

import json
from typing import Any

from vllm.config import set_current_vllm_config

from rollcall_runner.rollout.vllm.patches import PLAIN_SYNC, is_wanted, patch_worker
from rollcall_runner.rollout.vllm.private import PrivateWorker
from rollcall_runner.rollout.vllm.reload import Reloader
from rollcall_runner.rollout.weight_bucket import WeightBucket

patch_worker()  # vLLM imports this file before it builds the worker


class WeightReceiver(PrivateWorker):
    """Receives weights. vLLM mixes it into its worker, hence the prefix on each name. Arguments arrive as strings."""

    def rollcall_open_bucket(self: Any, handles: str) -> None:
        self._rollcall_bucket = WeightBucket.open(json.loads(handles)[self.rank])
        self._rollcall_reloader = Reloader(self.model_runner.get_model(), self.vllm_config, is_wanted(PLAIN_SYNC))

    def rollcall_load_bucket(self: Any, layout: str) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._rollcall_reloader.load(self._rollcall_bucket.read(json.loads(layout)))
        self._rollcall_bucket.wait()

    def rollcall_finish_loading(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._rollcall_reloader.finish()
