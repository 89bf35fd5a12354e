"""One rollout's training: forward and backward through Megatron's schedule, then its optimizer."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from transformers import AutoConfig

from rollcall_runner.errors import JobError
from rollcall_runner.settings import pick
from rollcall_runner.training.batches import MicroBatch, Trajectory, pack
from rollcall_runner.training.layers import Packing
from rollcall_runner.training.logprobs import LogprobHead, LogprobOptions
from rollcall_runner.training.loss import Clipping
from rollcall_runner.training.model import build_model, build_rope
from rollcall_runner.training.optimizer import Optimization, load_optimizer_state, with_optimizer
from rollcall_runner.training.process_groups import process_groups
from rollcall_runner.training.weights import hf_weights, load_hf_weights


@dataclass(frozen=True)
class Batching:
    global_batch_size: int
    max_tokens_per_gpu: int


class Trainer:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        batching: Batching,
        clipping: Clipping,
        optimization: Optimization,
        logprobs: LogprobOptions,
    ) -> None:
        self.device = device
        self._batching = batching
        self._groups = process_groups(device)
        hf_config = AutoConfig.from_pretrained(folder)
        self._model = build_model(hf_config, device, dtype, self._groups)
        self._rope = build_rope(hf_config, device)
        load_hf_weights(self._model, folder)
        self._wrapped, self._optimizer = with_optimizer(self._model, optimization, self._groups)
        self._head = LogprobHead(self._model, logprobs, clipping)
        self.counters = self._head.counters
        self.logp_backend = self._head.backend

    @classmethod
    def from_settings(
        cls, folder: Path, device: torch.device, dtype: torch.dtype, settings: Mapping[str, Any]
    ) -> Trainer:
        batching, clipping = pick(Batching, settings), pick(Clipping, settings)
        return cls(
            folder, device, dtype, batching, clipping, pick(Optimization, settings), pick(LogprobOptions, settings)
        )

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return hf_weights(self._model)

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Those of the last optimizer update."""
        return hf_weights(self._model, gradients=True)

    def update(self, trajectories: list[Trajectory]) -> dict[str, float]:
        """One optimizer update for each global batch that has a gradient; returns the step's metrics."""
        size = self._batching.global_batch_size
        global_batches = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        updates = [
            (batches, sum(len(each.response_ids) for each in members))
            for members in global_batches
            if (batches := self._pack([each for each in members if each.advantage]))
        ]
        # The first update finds its old log-probs on the way. Samples without an advantage need no backward pass.
        idle = self._pack([each for each in trajectories if not each.advantage])
        for batch in idle + [batch for batches, _ in updates[1:] for batch in batches]:
            batch.old_logprobs = self.logprobs(batch)
        outcomes = [self._optimize(batches, tokens) for batches, tokens in updates] or [(0.0, 0.0)]
        losses, grad_norms = zip(*outcomes, strict=True)
        return {
            "train/loss": statistics.fmean(losses),
            "train/grad_norm": statistics.fmean(grad_norms),
            "train/updates": len(updates),
            **_logprob_metrics(idle + [batch for batches, _ in updates for batch in batches]),
            **self.counters.report(),
            "perf/logprob_s": self._head.timer.take(),
        }

    @torch.no_grad()
    def logprobs(self, batch: MicroBatch) -> torch.Tensor:
        return self._forward(batch, self._head.logprobs)

    def sharded_state(self, loading: bool = False) -> dict[str, Any]:
        metadata = {"distrib_optim_sharding_type": "dp_reshardable", "dp_cp_group": self._groups.dp_cp}
        state = {"model": self._model.sharded_state_dict(metadata=metadata)}
        return state | {"optimizer": self._optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)}

    def load_state(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        load_optimizer_state(self._optimizer, state["optimizer"])

    def _pack(self, trajectories: list[Trajectory]) -> list[MicroBatch]:
        return pack(trajectories, self._batching.max_tokens_per_gpu, self.device)

    def _forward(self, batch: MicroBatch, head: Callable[..., Any]) -> Any:
        packing = Packing.of(batch.lengths, self._rope, like=self._model.decoder.final_norm.weight)
        return self._wrapped(
            batch.tokens[None],
            position_ids=None,
            attention_mask=None,
            packed_seq_params=packing,
            output_processor=head,
            output_processor_context=batch,
        )

    def _optimize(self, batches: list[MicroBatch], tokens: int) -> tuple[float, float]:
        """The loss is the mean over the global batch's response tokens, however they are cut up."""

        def forward_step(remaining: Iterator[MicroBatch], _: Any) -> tuple[torch.Tensor, Any]:
            batch = next(remaining)
            loss, logprobs = self._forward(batch, functools.partial(self._head.loss, 1 / tokens))
            if batch.old_logprobs is None:
                batch.old_logprobs = logprobs
            # Megatron divides by the number of micro-batches, so that is undone here.
            return loss, lambda loss: (loss * len(batches), loss.detach())

        self._wrapped.zero_grad_buffer()
        self._optimizer.zero_grad()
        losses = get_forward_backward_func(pp_size=self._groups.pp.size())(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=[self._wrapped],
            num_microbatches=len(batches),
            seq_length=self._batching.max_tokens_per_gpu,
            micro_batch_size=1,
            pg_collection=self._groups,
        )
        loss = float(sum(losses))
        # A sum is finite only if each term is. Megatron's own test, against a threshold, lets NaN through.
        gradient_sum = sum(float(buffer.grad_data.sum()) for buffer in self._wrapped.buffers)
        if not math.isfinite(loss + gradient_sum):
            raise JobError(
                f"the loss ({loss}) or its gradient is not finite, so the update was not applied. "
                "Lower `lr`, or check the model's weights."
            )
        _, grad_norm, _ = self._optimizer.step()
        return loss, float(grad_norm)


def _logprob_metrics(batches: list[MicroBatch]) -> dict[str, float]:
    ours = torch.cat([batch.old_logprobs for batch in batches if batch.old_logprobs is not None])
    engines = torch.cat([batch.rollout_logprobs for batch in batches])
    if not ours.isfinite().all():
        raise JobError("the trainer's log-probs are not finite. Lower `lr`, or check the model's weights.")
    return {
        "train/logprob_mean": float(ours.mean()),
        "train/rollout_logprob_abs_diff": float((ours - engines).abs().mean()),
    }
