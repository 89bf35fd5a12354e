"""One rollout's training. Every rank is given all the trajectories, and works on its share."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rollcall_runner.errors import NotFinite
from rollcall_runner.settings import pick
from rollcall_runner.team import Team
from rollcall_runner.training.batches import MicroBatch, Trajectory, balance
from rollcall_runner.training.logprobs import LogprobHead, LogprobOptions
from rollcall_runner.training.loss import Objective, kl_estimate
from rollcall_runner.training.model import Policy
from rollcall_runner.training.optimizer import Optimization, Optimizer
from rollcall_runner.training.path_trial import PathTrial
from rollcall_runner.training.process_groups import Layout, process_groups

_ADVICE = "Lower `lr`, or check the model's weights."


@dataclass(frozen=True)
class Batching:
    global_batch_size: int
    max_tokens_per_gpu: int
    recompute: bool


class Trainer:
    def __init__(self, team: Team, folder: Path, dtype: torch.dtype, settings: Mapping[str, Any]) -> None:
        self.team = team
        self.updates_begun = 0  # while it stays the same, so do the weights and the optimizer's state
        self._batching = pick(Batching, settings)
        self._objective = pick(Objective, settings)
        self._groups = groups = process_groups(team, pick(Layout, settings))
        self._policy = Policy(folder, team.device, dtype, groups, self._batching.recompute)
        self._reference = (
            Policy(folder, team.device, dtype, groups, recompute=False) if self._objective.kl_coef else None
        )
        self._optimizer = Optimizer(self._policy.module, pick(Optimization, settings))
        self._logp_options = pick(LogprobOptions, settings)
        self._head = LogprobHead(self._logp_options, self._objective, self._policy.vocabulary, team.device)
        # Losses and log-probs arise on the last stage, alike on each of its tensor-parallel ranks.
        self._reports = self._policy.module.post_process and groups.tp.rank() == 0
        self.counters = self._head.counters
        self.logp_backend = self._head.backend(like=torch.empty(8, 64, dtype=dtype, device=team.device))

    def update(self, trajectories: list[Trajectory]) -> dict[str, float]:
        """One optimizer update for each global batch that has a gradient; returns the step's metrics."""
        size = self._batching.global_batch_size
        global_batches = [
            self._objective.weighted(trajectories[start : start + size]) for start in range(0, len(trajectories), size)
        ]
        updates = [self._share([each for each in members if self._has_gradient(each)]) for members in global_batches]
        updates = [batches for batches in updates if batches]
        idle = self._share([each for each in trajectories if not self._has_gradient(each)])
        everything = idle + [batch for batches in updates for batch in batches]

        # The first update finds its old log-probs on the way, since it is on-policy.
        early = idle + [batch for batches in updates[1:] for batch in batches]
        for batch, logprobs in zip(early, self._policy.run(early, self._head.logprobs), strict=False):
            batch.old_logprobs = logprobs
        if self._reference:
            for batch, logprobs in zip(everything, self._reference.run(everything, self._head.logprobs), strict=False):
                batch.reference_logprobs = logprobs
        losses, grad_norms = zip(*[self._optimize(batches) for batches in updates] or [(0.0, 0.0)], strict=True)
        return {
            "train/loss": statistics.fmean(losses),
            "train/grad_norm": statistics.fmean(grad_norms),
            "train/updates": len(updates),
            **self._logprob_metrics(everything),
            **self.from_last_stage(self.counters.report() | {"perf/logprob_s": self._head.timer.take()}),
        }

    def logprobs(self, trajectories: list[Trajectory]) -> torch.Tensor:
        """Of all their response tokens, as one micro-batch."""
        batch = MicroBatch.of(trajectories, self.team.device, self._groups.tp.size())
        outputs = self._policy.run([batch], self._head.logprobs)
        return self.from_last_stage([output.cpu() for output in outputs])[0]

    def path_trial(self) -> PathTrial:
        return PathTrial(self.team, self._policy, self._optimizer, self._objective, self._logp_options)

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors under their Hugging Face names, valid until the next update. All ranks must read along."""
        return self._policy.weights.whole_tensors()

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """As `weights`, from the last update."""
        self._optimizer.gather_gradients()
        return self._policy.weights.whole_tensors(gradients=True)

    def from_last_stage(self, value: Any) -> Any:
        return self.team.gather(value)[-1]

    def sharded_state(self, loading: bool = False) -> dict[str, Any]:
        metadata = {"distrib_optim_sharding_type": "dp_reshardable", "dp_cp_group": self._groups.dp_cp}
        state = {"model": self._policy.module.sharded_state_dict(metadata=metadata)}
        return state | {"optimizer": self._optimizer.sharded_state(state, loading, metadata)}

    def load_state(self, state: dict[str, Any]) -> None:
        self._policy.module.load_state_dict(state["model"])
        self._optimizer.load_state(state["optimizer"])

    def offload_all_but_weights(self) -> None:
        if self._reference:
            self._reference.module.cpu()
        self._optimizer.offload_all_but_weights()

    def offload_weights(self) -> None:
        self._optimizer.offload_weights()

    def reload(self) -> None:
        self._optimizer.reload()
        if self._reference:
            self._reference.module.to(self.team.device)

    def _has_gradient(self, trajectory: Trajectory) -> bool:
        return bool(trajectory.advantage) or self._objective.is_regularised

    def _share(self, trajectories: list[Trajectory]) -> list[MicroBatch]:
        replicas = self._groups.dp
        bins = balance(trajectories, self._batching.max_tokens_per_gpu, replicas.size())
        own = bins[replicas.rank() :: replicas.size()]
        return [MicroBatch.of(members, self.team.device, self._groups.tp.size()) for members in own]

    def _optimize(self, batches: list[MicroBatch]) -> tuple[float, float]:
        self._optimizer.zero_gradients()
        losses = self._policy.run(batches, self._head.loss, trained=self._optimizer.wrapped)
        loss, gradient = self._summed([float(sum(losses)) if self._reports else 0.0, self._optimizer.gradient_sum()])
        if not math.isfinite(loss + gradient):
            raise NotFinite(f"the loss ({loss}) or its gradient is not finite, so no update was made. {_ADVICE}")
        self.updates_begun += 1
        return loss, self._optimizer.step()

    def _logprob_metrics(self, batches: list[MicroBatch]) -> dict[str, float]:
        sums = torch.zeros(5, dtype=torch.float64, device=self.team.device)
        for batch in batches:
            if self._reports and not batch.is_filler and (ours := batch.old_logprobs) is not None:
                reference = ours if batch.reference_logprobs is None else batch.reference_logprobs
                known = ~batch.rollout_logprobs.isnan()
                gaps = (ours - batch.rollout_logprobs).abs().where(known, 0)
                sums += torch.stack([torch.ones_like(ours), ours, kl_estimate(ours, reference), known, gaps]).sum(1)
        tokens, logprob, kl, compared, gap = self._summed(sums.tolist())
        if not math.isfinite(logprob):
            raise NotFinite(f"the trainer's log-probs are not finite. {_ADVICE}")
        metrics = {"train/logprob_mean": logprob / tokens, "train/rollout_logprob_abs_diff": gap / compared}
        return metrics | ({"train/kl": kl / tokens} if self._reference else {})

    def _summed(self, values: list[float]) -> list[float]:
        return [sum(column) for column in zip(*self.team.gather(values), strict=True)]
