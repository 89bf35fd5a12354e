"""From the last hidden states to the targets' log-probs: through the fused kernel, or Megatron's own logits."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import Any

import torch

from rollcall_kernels import UnsupportedInput, backend_for, linear_logp
from rollcall_runner.errors import JobError
from rollcall_runner.telemetry.kernel_counters import KernelCounters
from rollcall_runner.telemetry.timing import DeviceTimer
from rollcall_runner.training.batches import MicroBatch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LogprobOptions:
    logp: str
    logp_strict: bool
    temperature: float


class LogprobHead:
    """Megatron calls it, as the model's `output_processor`, in the output layer's place."""

    def __init__(self, model: Any, options: LogprobOptions) -> None:
        self._model = model
        self._options = options
        self._weight = model.shared_embedding_or_output_weight()
        self.counters = KernelCounters()
        self.timer = DeviceTimer(self._weight.device)

    @property
    def backend(self) -> str:
        if self._options.logp == "native":
            return "native"
        try:
            return backend_for(self._weight[:1], self._weight)
        except UnsupportedInput:
            return "native"

    def __call__(self, *, hidden_states: torch.Tensor, context: MicroBatch, **_: Any) -> torch.Tensor:
        hidden = hidden_states[:, 0].index_select(0, context.rows)  # prompts need no log-probs
        self.timer.mark()
        logprobs = self._fused(hidden, context.targets) if self._options.logp == "fused" else None
        if logprobs is None:
            logprobs = self._native(hidden, context.targets)
        self.timer.mark()
        if logprobs.requires_grad:
            logprobs.register_hook(self.timer.mark)
            hidden.register_hook(self.timer.mark)
        return logprobs

    def _fused(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor | None:
        started = time.perf_counter()
        try:
            logprobs = linear_logp(hidden, self._weight, targets, temperature=self._options.temperature)
        except UnsupportedInput as error:
            if self._options.logp_strict:
                raise JobError(
                    f"the fused log-prob cannot take this case: {error} "
                    "Set `logp-strict: false` to fall back, or `logp: native`."
                ) from error
            if not self.counters.totals()["fallback_count"]:
                log.warning("Falling back to native log-probs: %s", error)
            self.counters.count_fallback()
            return None
        self.counters.count_call(len(targets), time.perf_counter() - started)
        return logprobs

    def _native(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits, _ = self._model.output_layer(hidden[:, None], weight=self._weight)
        if self._options.temperature != 1:
            logits = logits / self._options.temperature
        return -self._model.compute_language_model_loss(targets[None], logits)[0]
