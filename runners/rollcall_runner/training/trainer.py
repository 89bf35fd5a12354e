"""Trains on one step's samples. The first rank deals them out, so that each gets only its own."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rollcall.fit.context_parallel import keeps_samples_whole
from rollcall.spec.rates import learning_rate
from rollcall.spec.settings import RlSettings
from rollcall_runner.models.adapter_files import Adapted, frozen_digest
from rollcall_runner.runtime.errors import UpdateRefused
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.checkpoint_shards import in_model_space, where_they_lie
from rollcall_runner.training.context_parallel import own_part
from rollcall_runner.training.logprob_gap import check_gap
from rollcall_runner.training.logprobs import LogprobHead
from rollcall_runner.training.loss import kl_estimate
from rollcall_runner.training.model.policy import Policy
from rollcall_runner.training.model.whole_tensors import Part
from rollcall_runner.training.optimizer import Optimizer
from rollcall_runner.training.process_groups import process_groups
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.shares import Bins, deal
from rollcall_runner.training.update_metrics import tallied_metrics

_ADVICE = "Lower `lr`, or check the model's weights."


class Trainer:
    def __init__(self, team: Team, folder: Path, dtype: torch.dtype, settings: RlSettings) -> None:
        self.team = team
        self.updates_begun = 0  # while it stays the same, so do the weights and the optimizer's state
        self.settings = settings
        self._groups = groups = process_groups(team, settings.tp, settings.pp, settings.ep, settings.cp)
        self._replica_of_rank = team.gather(groups.dp.rank())
        self.policy = Policy(folder, team.device, dtype, groups, settings.recompute, settings.lora, settings.seed)
        self.optimizer = Optimizer(self.policy.module, settings, self.policy.load)
        self.adapted = None
        if lora := settings.lora:
            digest = team.on_first(lambda: frozen_digest(folder, self.policy.shape.family))
            self.adapted = Adapted(lora.rank, lora.alpha, digest, self.policy.shape.tied)
        self._has_reference = bool(settings.kl_coef or settings.teacher)
        self._reference = None  # with adapters, the starting model is the policy without them
        if settings.teacher or (settings.kl_coef and not lora):
            self._reference = Policy(Path(settings.teacher or folder), team.device, dtype, groups, recompute=False)
            self._reference.load()
            self.policy.longest_shared = min(self.policy.longest_shared, self._reference.longest_shared)
        self._head = LogprobHead(settings, self.policy.vocabulary, team.device)
        # Losses and log-probs arise on the last stage, alike on each of its tensor-parallel ranks.
        self._reports = self.policy.module.post_process and groups.tp.rank() == 0
        self.counters = self._head.counters
        self.logp_backend = self._head.backend(like=torch.empty(8, 64, dtype=dtype, device=team.device))

    def update(self, samples: list[Sample], are_current: bool = False, steps_done: int = 0) -> dict[str, float]:
        """Makes one optimizer update for each global batch that has a gradient. Only the first rank's arguments count.

        Samples that `are_current` came from these very weights, so the engine's log-probs must agree with ours.
        `steps_done` sets the learning rate, and every rank must give it.
        """
        replicas, longest_shared = self._groups.dp.size(), self.policy.longest_shared
        shares = deal(samples, self.settings, replicas, longest_shared) if self.team.is_first else []
        share, are_current = self.team.scatter([(each, are_current) for each in shares], self._replica_of_rank)
        updates, idle = list(map(self._packed, share.updates)), self._packed(share.forward_only)
        everything = idle + [batch for batches in updates for batch in batches]

        # The first update finds its old log-probs on the way, since it is on-policy.
        early = idle + [batch for batches in updates[1:] for batch in batches]
        for batch, logprobs in zip(early, self.policy.run(early, self._head.old_logprobs), strict=False):
            batch.old_logprobs = logprobs
        if self._has_reference:
            for batch, logprobs in zip(everything, self._reference_logprobs(everything), strict=False):
                batch.reference_logprobs = logprobs
        # The first backward pass completes the old log-probs, which are judged before any weight changes.
        losses, grad_norms = [self._backward(batches) for batches in updates[:1]], []
        of_logprobs = self._logprob_metrics(everything)
        if are_current:
            check_gap(of_logprobs["train/rollout_logprob_abs_diff"], self.settings, self.updates_begun == 0)
        lr = learning_rate(self.settings, steps_done)
        for number, batches in enumerate(updates):
            losses += [self._backward(batches)] if number else []
            self.updates_begun += 1
            grad_norms.append(self.optimizer.step(lr))
        readings = self._head.tally.take()
        return {
            "train/loss": statistics.fmean(losses or [0.0]),
            "train/grad_norm": statistics.fmean(grad_norms or [0.0]),
            "train/updates": len(updates),
            "train/lr": lr,
            **of_logprobs,
            **tallied_metrics(self.team.gather(readings if self._reports else {})),
            **self.from_last_stage(self.counters.report() | {"perf/logprob_s": self._head.timer.take()}),
        }

    def logprobs(self, samples: list[Sample]) -> torch.Tensor:
        """Gives the log-probs of all their generated tokens, computed as one micro-batch."""
        batch = self.pack(samples)
        outputs = self.policy.run([batch], self._head.logprobs)
        own = [output.cpu() for output in outputs if self._reports and not batch.is_filler]
        parts = self.team.gather(own if self._groups.dp.rank() == 0 else [])
        return torch.cat([output for outputs in parts for output in outputs])

    def pack(self, samples: list[Sample], may_share: bool = True) -> MicroBatch:
        """Gives this rank's part of the micro-batch of these samples."""
        groups, longest_shared = self._groups, self.policy.longest_shared if may_share else 0
        batch = MicroBatch.of(samples, self.team.device, groups.tp.size() * groups.cp.size(), longest_shared)
        sample_rows = [each.generated_length for each in samples] if keeps_samples_whole(self.settings) else None
        return own_part(batch, groups, sample_rows)

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields whole tensors under their Hugging Face names, valid until the next update.

        Any adapters are merged into them. All ranks must read along.
        """
        return self.policy.weights()

    def adapters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the adapters' factors under PEFT's names, as `weights` yields the weights."""
        return self.policy.lora.whole.of(Part.value) if self.policy.lora else iter(())

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the last update's gradients, as `weights` yields the weights, or `adapters` the adapters."""
        self.optimizer.gather_gradients()
        return self.policy.gradients()

    def from_last_stage(self, value: Any) -> Any:
        return self.team.gather(value)[-1]

    def sharded_state(self, as_formerly: bool = False) -> dict[str, Any]:
        """Describes what a checkpoint holds. Adam's state is loaded in place."""
        metadata = {"dp_cp_group": self._groups.dp_cp}
        state = {"model": self.policy.sharded_state(metadata)}
        if as_formerly:
            return state | {"optimizer": self.optimizer.former_state(state, metadata)}
        flat = where_they_lie(self.optimizer.wrapped, state["model"], self.optimizer.flat_states())
        adam = in_model_space(flat, state["model"], self.policy.vocabulary)
        updates = max(self.team.gather([int(count) for count in self.optimizer.step_counters()[:1]]))[0]
        return state | {"adam": adam, "updates": updates}

    def load_state(self, state: dict[str, Any]) -> None:
        self.policy.module.load_state_dict(state["model"], strict=not self.adapted)
        if "optimizer" in state:
            self.optimizer.load_former_state(state["optimizer"])
        else:
            for count in self.optimizer.step_counters():
                count.fill_(state["updates"])

    def offload_all_but_weights(self) -> None:
        if self._reference:
            self._reference.module.cpu()
        self.optimizer.offload_all_but_weights()

    def offload_weights(self) -> None:
        self.optimizer.offload_weights()

    def reload(self) -> None:
        self.optimizer.reload()
        if self._reference:
            self._reference.module.to(self.team.device)

    def _packed(self, bins: Bins) -> list[MicroBatch]:
        return [self.pack(samples) for samples in bins]

    def _reference_logprobs(self, batches: list[MicroBatch]) -> list[torch.Tensor]:
        if self._reference:
            return self._reference.run(batches, self._head.for_vocabulary(self._reference.vocabulary).logprobs)
        assert self.policy.lora
        with self.policy.lora.switched_off():
            return self.policy.run(batches, self._head.logprobs)

    def _backward(self, batches: list[MicroBatch]) -> float:
        self.optimizer.zero_gradients()
        losses = self.policy.run(batches, self._head.loss, trained=self.optimizer.wrapped)
        loss, gradient = self._summed([float(sum(losses)) if self._reports else 0.0, self.optimizer.gradient_size()])
        if not math.isfinite(loss + gradient):
            raise UpdateRefused(f"the loss ({loss}) or its gradient is not finite, so no update was made. {_ADVICE}")
        return loss

    def _logprob_metrics(self, batches: list[MicroBatch]) -> dict[str, float]:
        sums = torch.zeros(5, dtype=torch.float64, device=self.team.device)
        for batch in batches:
            if self._reports and not batch.is_filler and (ours := batch.old_logprobs) is not None:
                reference = ours if batch.reference_logprobs is None else batch.reference_logprobs
                known = ~batch.rollout_logprobs.isnan()
                gaps = (ours - batch.rollout_logprobs).abs().where(known, 0)
                # A teacher is far from the model, and there the plain difference is less noisy than k3.
                divergence = ours - reference if self.settings.teacher else kl_estimate(ours, reference)
                sums += torch.stack([torch.ones_like(ours), ours, divergence, known, gaps]).sum(1)
        tokens, logprob, kl, compared, gap = self._summed(sums.tolist())
        if not math.isfinite(logprob):
            raise UpdateRefused(f"the trainer's log-probs are not finite. {_ADVICE}")
        metrics = {"train/logprob_mean": logprob / tokens}
        metrics |= {"train/rollout_logprob_abs_diff": gap / compared} if compared else {}  # `sft` has no engine
        name = "train/teacher_kl" if self.settings.teacher else "train/kl"
        return metrics | ({name: kl / tokens} if self._has_reference else {})

    def _summed(self, values: list[float]) -> list[float]:
        return [sum(column) for column in zip(*self.team.gather(values), strict=True)]
