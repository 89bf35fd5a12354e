"""Turns the last hidden states into the targets' log-probs and the loss, through the fused kernel or natively."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from rollcall.spec.algorithms import Objective
from rollcall.spec.settings import RlSettings
from rollcall_kernels import UnsupportedInput, backend_for, linear_grpo_loss, linear_logp
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.telemetry.kernel_counters import KernelCounters
from rollcall_runner.telemetry.timing import DeviceTimer
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.loss import policy_loss
from rollcall_runner.training.native_logprobs import native_entropy, native_logprobs
from rollcall_runner.training.own_loss import asks_for
from rollcall_runner.training.update_metrics import Tally, entropy_rows

log = logging.getLogger(__name__)


class LogprobHead:
    """Takes the output layer's place. `logprobs` and `loss` are called on the last pipeline stage."""

    def __init__(self, settings: RlSettings, vocabulary: int, device: torch.device) -> None:
        self._settings = settings
        self._objective = Objective.of(settings)
        self._vocabulary = vocabulary
        self.counters = KernelCounters()
        self.timer = DeviceTimer(device)
        self.tally = Tally(self._objective)

    def for_vocabulary(self, vocabulary: int) -> LogprobHead:
        """Returns a head for a second model, whose calls and time count as this one's."""
        other = copy.copy(self)
        other._vocabulary = vocabulary
        return other

    def backend(self, like: torch.Tensor) -> str:
        try:
            return backend_for(like[:1], like) if self._settings.logp == "fused" else "native"
        except UnsupportedInput:
            return "native"

    def logprobs(self, model: Any, hidden_states: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        return self._timed_logprobs(model, response_rows(model, hidden_states, batch), batch)

    def old_logprobs(self, model: Any, hidden_states: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        """Returns the log-probs from before the step's updates, which the metrics are about too."""
        hidden = response_rows(model, hidden_states, batch)
        logprobs = self._timed_logprobs(model, hidden, batch)
        if _is_measured(batch):
            self._tally_entropy(model, hidden, batch)
            self.tally.add_old(batch, logprobs)
        return logprobs

    def loss(self, model: Any, hidden_states: torch.Tensor, batch: MicroBatch, scale: int = 0) -> torch.Tensor:
        """Returns the loss, and stores an on-policy batch's log-probs as its old log-probs.

        `scale` is the gradient that the loss will get, if that is not the one that `Policy.run` gives it.
        """
        objective, hidden = self._objective, response_rows(model, hidden_states, batch)
        if batch.old_logprobs is None and _is_measured(batch):  # first, while no logits take up memory
            self._tally_entropy(model, hidden, batch)
        self.timer.mark()
        if objective.has_fused_loss:
            outputs, entropy = self._fused_loss(model, hidden, batch, scale or model.pg_collection.dp_cp.size()), None
            logprobs = outputs[1] if outputs else self._native(model, hidden, batch.targets, with_entropy=False)[0]
        else:
            outputs, with_entropy = None, objective.entropy_coef > 0 or asks_for(objective, "entropy")
            logprobs, entropy = self._logprobs_and_entropy(model, hidden, batch.targets, with_entropy)
        loss = outputs[0] if outputs else policy_loss(objective, logprobs, entropy, batch)
        self.timer.mark()
        loss.register_hook(self.timer.mark)  # the backward pass, from the loss to the hidden states
        hidden.register_hook(self.timer.mark)
        if batch.old_logprobs is None:
            batch.old_logprobs = logprobs.detach()
            if _is_measured(batch):
                self.tally.add_old(batch, batch.old_logprobs)
        if _is_measured(batch):
            self.tally.add_update(batch, logprobs.detach(), batch.old_logprobs)
        return loss

    def _timed_logprobs(self, model: Any, hidden: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        self.timer.mark()
        logprobs, _ = self._logprobs_and_entropy(model, hidden, batch.targets, with_entropy=False)
        self.timer.mark()
        return logprobs

    @torch.no_grad()
    def _tally_entropy(self, model: Any, hidden: torch.Tensor, batch: MicroBatch) -> None:
        """Measures the entropy apart from the loss, and outside its timer and counters, so that it changes neither."""
        rows = entropy_rows(batch)
        hidden, targets = hidden[rows], batch.targets[rows]
        if self.backend(like=head_weight(model)) == "native":
            entropy = native_entropy(model, self._logits(model, hidden), self._vocabulary)
        else:
            _, entropy = linear_logp(hidden, head_weight(model), targets, return_entropy=True, **self._options(model))
        self.tally.add_entropy(batch, entropy)

    def _fused_loss(self, model: Any, hidden: torch.Tensor, batch: MicroBatch, scale: int) -> Any:
        return self._fused(
            linear_grpo_loss,
            model,
            hidden,
            batch.targets,
            advantages=batch.advantages,
            token_weights=batch.weights,
            old_logp=batch.old_logprobs,
            clip_low=self._objective.clip_low,
            clip_high=self._objective.clip_high,
            dual_clip=self._objective.dual_clip,
            loss_scale=scale,
        )

    def _logprobs_and_entropy(
        self, model: Any, hidden: torch.Tensor, targets: torch.Tensor, with_entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        outputs = self._fused(linear_logp, model, hidden, targets, return_entropy=with_entropy)
        if outputs is None:
            return self._native(model, hidden, targets, with_entropy)
        return outputs if with_entropy else (outputs, None)

    def _fused(
        self, kernel: Callable[..., Any], model: Any, hidden: torch.Tensor, targets: torch.Tensor, **options: Any
    ) -> Any:
        """Calls the fused kernel, or returns None where the native path is to run."""
        if self._settings.logp == "native":
            return None
        weight, started = head_weight(model), time.perf_counter()
        main_grad = weight.main_grad if hidden.requires_grad and weight.requires_grad else None
        try:
            outputs = kernel(
                hidden,
                # Megatron's hook would add the kernel's stand-in zeros to the whole buffer, so it must see none.
                weight if main_grad is None else weight.detach().requires_grad_(),
                targets,
                main_grad=main_grad,
                reduce_hidden_grad=False,  # the gather in response_rows does it
                **self._options(model),
                **options,
            )
        except UnsupportedInput as error:
            if self._settings.logp_strict:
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

    def _options(self, model: Any) -> dict[str, Any]:
        group = model.pg_collection.tp
        return {
            "temperature": self._settings.temperature,
            "tp_group": group if group.size() > 1 else None,
            "vocab_start_index": group.rank() * len(head_weight(model)),
            "global_vocab_size": self._vocabulary,
        }

    def _native(
        self, model: Any, hidden: torch.Tensor, targets: torch.Tensor, with_entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        return native_logprobs(model, self._logits(model, hidden), targets, self._vocabulary, with_entropy)

    def _logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        logits = torch.nn.functional.linear(hidden, head_weight(model))
        return logits if self._settings.temperature == 1 else logits / self._settings.temperature


def _is_measured(batch: MicroBatch) -> bool:
    return len(batch.targets) > 0 and not batch.is_filler


def head_weight(model: Any) -> Any:
    tied = model.share_embeddings_and_output_weights
    return model.shared_embedding_or_output_weight() if tied else model.output_layer.weight


def response_rows(model: Any, hidden_states: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Selects the hidden states that predict response tokens, since prompts need no log-probs."""
    if model.config.sequence_parallel:
        hidden_states = gather_from_sequence_parallel_region(hidden_states, group=model.pg_collection.tp)
    return hidden_states.squeeze(1).index_select(0, batch.rows)
