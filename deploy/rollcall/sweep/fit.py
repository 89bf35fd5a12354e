"""Says whether a job fits its runner's GPUs and hosts, and finds the nearest settings that would."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.config.runner import Runner
from rollcall.fit.disk import Disk
from rollcall.fit.memory import GIB, Memory, Terms
from rollcall.fit.model_shape import ModelShape
from rollcall.registry.model_configs import folder_config, hub_config
from rollcall.registry.resolved import Resolved
from rollcall.spec.settings import RlKey, RlSettings
from rollcall.sweep.axes import flatten
from rollcall.sweep.sources import hub_model, local_path

_USABLE = 0.985  # a GPU of "80 GB" shows CUDA 79.2 GiB
_MOST_GPUS = 64
Changes = dict[RlKey, Any]


def model_config(root: Path, model: str, resolved: Resolved, may_fetch: bool = False) -> dict[str, Any] | None:
    repo = hub_model(root, model)
    return hub_config(repo, resolved, may_fetch) if repo else folder_config(local_path(root, model))


@dataclass(frozen=True)
class Fit:
    config: Mapping[str, Any]
    runner: Runner
    memory: Memory
    teacher: Mapping[str, Any] | None = None  # its config

    @classmethod
    def of(
        cls,
        config: Mapping[str, Any] | None,
        runner: Runner | None,
        settings: RlSettings,
        precision: str,
        teacher: Mapping[str, Any] | None = None,
    ) -> Fit | None:
        """Estimates a job's memory, or returns None without GPUs, or without the model's or the GPUs' size."""
        if not (config and runner and runner.gpu_memory_gib and runner.gpus_per_node and settings.gpus):
            return None
        try:
            shape, of_teacher = ModelShape.of(config), ModelShape.of(teacher or {}) if settings.teacher else None
        except ValueError:
            return None
        memory = Memory(shape, settings, precision, runner.gpu_memory_gib * GIB * _USABLE, of_teacher)
        return cls(config, runner, memory, teacher)

    @property
    def gpu_bytes(self) -> float:
        """Gives the GPU memory of the fullest phase."""
        return max(sum(terms.values()) for terms in self.memory.phases().values())

    @property
    def host_bytes(self) -> float:
        """Gives the host memory of each node."""
        return sum(self._host.values())

    @property
    def disk(self) -> Disk:
        return Disk.of(self.memory.model, self.memory.settings, self.memory.precision)

    def shortfall(self) -> str | None:
        memory, runner = self.memory, self.runner
        each_gpu = f"but a GPU of `{runner.name}` has {memory.gpu_bytes / GIB:.1f}"
        needs = [(f"{name} needs", terms, memory.gpu_bytes, each_gpu) for name, terms in memory.phases().items()]
        if memory.settings.rollout.engine == "vllm":
            share = f"but gpu-memory-utilization gives it {memory.engine_share / GIB:.1f}"
            needs.append(("vLLM needs", memory.engine_minimum(), memory.engine_share, share))
        if runner.host_memory_gib:
            host = f"but a node of `{runner.name}` has {runner.host_memory_gib:g}"
            needs.append(("the host needs", self._host, runner.host_memory_gib * GIB, host))
        short = [f"{who} {shown_sum(terms)}, {but}" for who, terms, most, but in needs if sum(terms.values()) > most]
        return "; ".join(short) or None

    def nearest(self) -> Changes | None:
        """Finds changes, by dotted name, that make the job fit on the fewest GPUs. Each of them is needed."""
        present = flatten(dict(self.memory.settings.mapping))  # an `sft` job lacks the engine's settings
        for gpus in self._gpu_counts():
            for on_host, cp in itertools.product((False, True), self._context_sizes(gpus)):
                changes = {name: each for name, each in self._savings(gpus, on_host, cp).items() if name in present}
                if not self._fits_with(changes):
                    continue
                for name in [name for name in changes if name != "gpus"]:
                    tried = ({**changes, name: value} for value in self._milder(name, changes[name]))
                    changes = next(filter(self._fits_with, tried), changes)
                return {name: value for name, value in changes.items() if value != present[name]}
        return None

    @property
    def _host(self) -> Terms:
        return self.memory.host(min(self.memory.gpus, self.runner.gpus_per_node))

    def _gpu_counts(self) -> Iterator[int]:
        gpus, node = self.memory.gpus, self.runner.gpus_per_node
        yield gpus
        if self.runner.executor == "slurm" or gpus < node:
            most = _MOST_GPUS if self.runner.executor == "slurm" else node
            yield from (count for count in range(gpus + 1, most + 1) if node % count == 0 or count % node == 0)

    def _context_sizes(self, gpus: int) -> list[int]:
        own, heads = self.memory.settings.cp, self.memory.model.heads
        return [own, *(size for size in range(own + 1, gpus + 1) if heads % size == 0)]

    def _savings(self, gpus: int, on_host: bool, cp: int) -> Changes:
        """Lists all that saves memory, with what costs the most speed first."""
        memory, settings, model = self.memory, self.memory.settings, self.memory.model
        stage, node = max(1, (gpus - settings.rollout_gpus) // settings.pp), self.runner.gpus_per_node
        rollout_tp = math.gcd(settings.rollout_gpus or gpus, gpus, node, model.heads)
        engine = sum(
            dataclasses.replace(memory, settings=_changed(settings, {"rollout-tp": rollout_tp}))
            .engine_minimum()
            .values()
        )
        return {
            "optimizer": "cpu-adam" if on_host else settings.optimizer,
            "recompute": True,
            "grad-dtype": "bf16" if memory.precision == "bf16" else settings.grad_dtype,
            "cp": cp,
            "max-tokens-per-gpu": math.ceil((settings.max_prompt_len + settings.max_response_len) / cp),
            "tp": math.gcd(stage // cp, node, model.heads // cp, model.kv_heads, model.dense_inner, model.shared_inner),
            "rollout.gpu-memory-utilization": min(0.9, math.ceil(20 * min(engine / memory.gpu_bytes, 1) + 2) / 20),
            "rollout-tp": rollout_tp,
            "ep": math.gcd(stage, model.experts or 1),
            "logp": "fused",
            "rollout.offload": "auto",
            "gpus": gpus,
        }

    def _milder(self, name: RlKey, value: Any) -> Iterator[Any]:
        """Yields the user's own value, then those between it and `value`."""
        yield (own := flatten(dict(self.memory.settings.mapping))[name])
        if name == "max-tokens-per-gpu":
            yield from (own >> times for times in range(1, own.bit_length()) if own >> times > value)
        elif name in ("tp", "ep", "rollout-tp"):
            yield from (size for size in range(own + 1, value) if value % size == 0)

    def _fits_with(self, changes: Changes) -> bool:
        from rollcall.fit.limits import unsupported_model  # late, since `plan` never looks for changes
        from rollcall.fit.teacher import unsupported_teacher

        settings = _changed(self.memory.settings, changes)
        trainers, pp, ep = settings.gpus - settings.rollout_gpus, settings.pp, settings.ep
        replicas, spare = divmod(trainers, settings.tp * pp * settings.cp)
        uneven = spare or trainers % (ep * pp) or settings.global_batch_size % replicas
        is_too_long = settings.max_prompt_len + settings.max_response_len > settings.max_tokens_per_gpu * settings.cp
        if uneven or is_too_long or (settings.rollout_gpus or trainers) % settings.rollout_tp:
            return False
        changed = dataclasses.replace(self, memory=dataclasses.replace(self.memory, settings=settings))
        if self.teacher and any(unsupported_teacher(self.teacher, self.config, settings)):
            return False
        return not any(unsupported_model(self.config, settings)) and changed.shortfall() is None


def _changed(settings: RlSettings, changes: Changes) -> RlSettings:
    mapping = dict(settings.mapping)
    for name, value in changes.items():
        outer, _, inner = name.partition(".")
        mapping[outer] = mapping[outer] | {inner: value} if inner else value
    return RlSettings(mapping)


def shown_sum(terms: Terms) -> str:
    parts = " + ".join(f"{name} {size / GIB:.1f}" for name, size in terms.items())
    return f"{parts} = {sum(terms.values()) / GIB:.1f} GiB"
