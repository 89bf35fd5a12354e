"""Puts the same samples through the native and the fused log-prob path, and measures both.

It makes no update and has heads of its own, so the weights, the optimizer's state and the job's counters stay.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from rollcall.fit.memory import FIXED_SAMPLE_SHARES, may_double
from rollcall.spec.algorithms import Objective
from rollcall.spec.settings import RlSettings
from rollcall_runner.kernel_check.exact_head import exact_head, sketch
from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.logprobs import LogprobHead, head_weight
from rollcall_runner.training.loss import with_loss_weights
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer

PATHS = ("native", "fused")
REPEATS = 24


class _WholePass(NamedTuple):
    gradient: torch.Tensor  # the sketches of this rank's parameters, on the host
    peak_bytes: int | None


class PathTrial:
    """Compares the two log-prob paths. Every data-parallel replica takes the same samples; all ranks call `run`."""

    def __init__(self, trainer: Trainer) -> None:
        team, policy, optimizer, settings = trainer.team, trainer.policy, trainer.optimizer, trainer.settings
        # No engine wrote these samples, so a floor would mask nearly all their tokens.
        settings = RlSettings({**settings.mapping, "importance-floor": 0.0})
        self._team, self._policy, self._optimizer, self._objective = team, policy, optimizer, Objective.of(settings)
        self._temperature, self._pack = settings.temperature, trainer.pack
        self._on_gpu = team.device.type == "cuda"
        lenient = {path: RlSettings({**settings.mapping, "logp": path, "logp-strict": False}) for path in PATHS}
        self._heads = {path: LogprobHead(lenient[path], policy.vocabulary, team.device) for path in PATHS}

    def run(self, samples_of: Callable[[float], list[Sample]]) -> dict[str, Any]:
        """Measures both paths. `samples_of(share)` gives samples for that share of the largest micro-batch."""
        batch, share, first_native = self._largest_that_fits(samples_of)
        passes = {path: self._whole_pass(path, batch) for path in PATHS}
        states = self._policy.run([batch], lambda model, hidden_states, batch: hidden_states)
        on_last_stage = self._team.gather(self._heads_alone(states[0], batch) if states else None)
        measured = [each for each in on_last_stage if each]
        self._optimizer.zero_gradients()
        if self._on_gpu:
            torch.cuda.empty_cache()
        counters = self._team.gather(self._heads["fused"].counters.totals())[-1]
        return {
            "tokens": sum(batch.lengths),
            "response_tokens": sum(each.generated_length for each in samples_of(share)),
            "share_of_micro_batch": share,
            "fused_backend": self._heads["fused"].backend(like=next(self._policy.module.parameters()).new_empty(8, 64)),
            "fused_calls": counters["call_count"],
            "fused_fallbacks": counters["fallback_count"],
            "model_gradient": {
                "norm": math.sqrt(sum(self._team.gather(_squares(first_native.gradient)))),
                "fused_to_native": self._distance(passes["fused"].gradient, passes["native"].gradient),
                "native_to_native": self._distance(first_native.gradient, passes["native"].gradient),
            },
            "paths": {
                path: _over_ranks([each[path] for each in measured])
                | {"peak_bytes": _largest(self._team.gather(passes[path].peak_bytes))}
                for path in PATHS
            },
        }

    def _largest_that_fits(self, samples_of: Callable[[float], list[Sample]]) -> tuple[MicroBatch, float, _WholePass]:
        """Doubles the micro-batch while that is sure to fit, since one rank out of memory would hang the others."""
        for share in FIXED_SAMPLE_SHARES:
            samples = with_loss_weights(self._objective, samples_of(share))
            batch = self._pack(samples, may_share=False)
            native = self._whole_pass("native", batch)
            if not all(self._team.gather(_has_room_to_double(native.peak_bytes))):
                break
        return batch, share, native

    def _whole_pass(self, path: str, batch: MicroBatch) -> _WholePass:
        self._optimizer.zero_gradients()
        with self._peak_memory() as peak:
            self._policy.run([dataclasses.replace(batch)], self._heads[path].loss, trained=self._optimizer.wrapped)
        self._heads[path].timer.take()
        parameters: Any = (each for each in self._policy.module.parameters() if each.requires_grad)
        return _WholePass(torch.cat([sketch(each.main_grad).cpu() for each in parameters]), peak[0])

    def _heads_alone(self, states: torch.Tensor, batch: MicroBatch) -> dict[str, dict[str, Any]]:
        """Measures errors and times from the last hidden states on, where the two paths begin to differ."""
        model = self._policy.module
        exact = exact_head(model, states, batch, self._objective, self._temperature, self._policy.vocabulary)
        measured: dict[str, dict[str, Any]] = {}
        for path in PATHS:
            with torch.no_grad():
                forward_only = self._heads[path].logprobs(model, states, batch)
            logprobs, hidden_grad, _ = self._head_pass(path, states, batch)
            errors = (torch.stack([forward_only, logprobs]) - exact.logprobs).abs()
            measured[path] = {
                "rows": 0 if batch.is_filler else len(logprobs),
                "logprob_mean": float(logprobs.mean()),
                "logprob_error_mean": float(errors.mean()),
                "logprob_error_max": float(errors.max()),
                "hidden_grad": (_squares(hidden_grad - exact.hidden_grad), _squares(exact.hidden_grad)),
                "seconds": [],
            }
            if (weight := head_weight(model)).requires_grad:
                error = sketch(weight.main_grad) - exact.weight_grad
                measured[path]["weight_grad"] = _squares(error), _squares(exact.weight_grad)
        for repeat in range(REPEATS):
            for path in PATHS[:: -1 if repeat % 2 else 1]:  # alternated, since a GPU's clock drifts as it warms
                measured[path]["seconds"].append(self._head_pass(path, states, batch)[2])
        return measured

    def _head_pass(self, path: str, states: torch.Tensor, batch: MicroBatch) -> tuple[Any, Any, float]:
        """Returns log-probs, the hidden states' gradient, and the span that `perf/logprob_s` measures."""
        head, batch, states = self._heads[path], dataclasses.replace(batch), states.detach().requires_grad_()
        self._optimizer.zero_gradients()
        head.loss(self._policy.module, states, batch, scale=1).backward()
        return batch.old_logprobs, states.grad, head.timer.take()

    @contextmanager
    def _peak_memory(self) -> Iterator[list[int | None]]:
        peak: list[int | None] = [None]
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        yield peak
        if self._on_gpu:
            peak[0] = torch.cuda.max_memory_allocated()

    def _distance(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        return _relative(self._team.gather((_squares(ours - theirs), _squares(theirs))))


def _has_room_to_double(peak_bytes: int | None) -> bool:
    if peak_bytes is None:
        return True
    resident = torch.cuda.memory_allocated()
    room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - resident
    return may_double(peak_bytes - resident, room)


def _over_ranks(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Merges the ranks' results.

    Gradients are sharded, context parallelism splits the log-probs, and the last rank's clock counts.
    """
    rows = [each["rows"] for each in ranks]
    return {
        **{
            name: statistics.fmean([each[name] for each in ranks], rows)
            for name in ("logprob_mean", "logprob_error_mean")
        },
        "logprob_error_max": float(torch.tensor([each["logprob_error_max"] for each in ranks]).max()),  # keeps a NaN
        "seconds": ranks[-1]["seconds"],
        **{  # a frozen head has no gradient
            f"{name}_error": _relative([each[name] for each in ranks]) if name in ranks[0] else None
            for name in ("hidden_grad", "weight_grad")
        },
    }


def _relative(parts: list[tuple[float, float]]) -> float:
    difference, whole = map(sum, zip(*parts, strict=True))
    return math.sqrt(difference / whole) if whole else math.nan


def _squares(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.float())) ** 2


def _largest(values: list[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)
