"""From the last hidden states to the targets' log-probs: through the fused kernel, or Megatron's own logits."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from rollcall_kernels import UnsupportedInput, backend_for, linear_grpo_loss, linear_logp
from rollcall_runner.errors import JobError
from rollcall_runner.telemetry.kernel_counters import KernelCounters
from rollcall_runner.telemetry.timing import DeviceTimer
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.loss import Clipping, clipped_loss

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class LogprobOptions:
    logp: str
    logp_strict: bool
    temperature: float


class LogprobHead:
    """Takes the output layer's place: `logprobs` and `loss` are each an `output_processor` for Megatron's model."""

    def __init__(self, model: Any, options: LogprobOptions, clipping: Clipping) -> None:
        self._model = model
        self._options = options
        self._clipping = clipping
        tied = model.share_embeddings_and_output_weights
        self._weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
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

    def logprobs(self, *, hidden_states: torch.Tensor, context: MicroBatch, **_: Any) -> torch.Tensor:
        hidden = _response_rows(hidden_states, context)
        self.timer.mark()
        logprobs: Any = self._fused(linear_logp, hidden, context.targets)
        if logprobs is None:
            logprobs = self._native(hidden, context.targets)
        self.timer.mark()
        return logprobs

    def loss(
        self, token_weight: float, *, hidden_states: torch.Tensor, context: MicroBatch, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The clipped objective, and the detached log-probs."""
        batch, hidden = context, _response_rows(hidden_states, context)
        self.timer.mark()
        outputs = self._fused(
            linear_grpo_loss,
            hidden,
            batch.targets,
            advantages=batch.advantages,
            token_weights=torch.full_like(batch.advantages, token_weight),
            old_logp=batch.old_logprobs,
            clip_low=self._clipping.clip_low,
            clip_high=self._clipping.clip_high,
            main_grad=self._weight.main_grad,
        )
        if outputs is None:
            logprobs = self._native(hidden, batch.targets)
            loss = clipped_loss(logprobs, batch.old_logprobs, batch.advantages, self._clipping)
            outputs = loss * token_weight, logprobs.detach()
        self.timer.mark()
        outputs[0].register_hook(self.timer.mark)  # the backward pass, from the loss to the hidden states
        hidden.register_hook(self.timer.mark)
        return outputs

    def _fused(self, kernel: Callable[..., T], hidden: torch.Tensor, targets: torch.Tensor, **options: Any) -> T | None:
        """None where the native path is to run."""
        if self._options.logp == "native":
            return None
        started = time.perf_counter()
        try:
            outputs = kernel(hidden, self._weight, targets, temperature=self._options.temperature, **options)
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
        return outputs

    def _native(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits, _ = self._model.output_layer(hidden[:, None], weight=self._weight)
        if self._options.temperature != 1:
            logits = logits / self._options.temperature
        return -self._model.compute_language_model_loss(targets[None], logits)[0]


def _response_rows(hidden_states: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Prompts need no log-probs."""
    return hidden_states.squeeze(1).index_select(0, batch.rows)
