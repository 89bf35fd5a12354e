"""Times a training step on one GPU with LoRA and with full tuning, and the merge that a sync of the adapters adds.

    python -m benchmarks.training.lora [MODEL] [--tokens N]

A step is forward, backward, gradient clipping and Adam, over sequences of mixed lengths.
"""

import collections
import functools
from typing import Any

import torch
from benchmarks.training import workload

from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer

ARMS: dict[str, dict[str, Any]] = {"full": {}, "lora": {"lora": {"rank": 16}}}


def _step(trainer: Trainer, batch: list[Sample]) -> dict[str, float]:
    return {"logprob_ms": 1000 * trainer.update(batch)["perf/logprob_s"]}


def _merge(trainer: Trainer) -> None:
    collections.deque(trainer.weights(), maxlen=0)


def compare(name: str, tokens: int, rounds: int) -> dict[str, Any]:
    batch, folder, trainers, sizes = workload.mixed_lengths(tokens), workload.checkpoint(name), {}, {}
    for arm, changes in ARMS.items():
        workload.release_memory()
        before, settings = torch.cuda.memory_allocated(), workload.settings_for(batch, changes | {"gpus": 1})
        trainers[arm] = Trainer(workload.team(), folder, torch.bfloat16, settings)
        estimate = Memory(ModelShape.of(workload.config_of(name)), settings, "bf16", 80 * GIB).trainer()
        sizes[arm] = {
            "gib_resident": (torch.cuda.memory_allocated() - before) / GIB,
            "gib_estimated_in_all": (sum(estimate.values()) - estimate["bucket"]) / GIB,
        }
    steps: dict[str, Any] = {arm: functools.partial(_step, trainer, batch) for arm, trainer in trainers.items()}
    figures = workload.race(steps | {"merge": functools.partial(_merge, trainers["lora"])}, rounds)
    speed_up = figures["full"]["ms"] / figures["lora"]["ms"]
    return {label: row | sizes.get(label, {}) for label, row in figures.items()} | {"speed_up": speed_up}


if __name__ == "__main__":
    workload.run_command(__doc__, compare, list(workload.MODELS), model="Qwen3-1.7B", rounds=5)
