"""Times a training step on one GPU with and without its metrics of entropy, clipping and importance ratios.

    python -m benchmarks.update_metrics [MODEL] [--tokens N]

The step has no rollout, so the share of a whole step is smaller than the one printed.
"""

import functools
from typing import Any
from unittest import mock

import torch
from benchmarks.training import workload

from rollcall_runner.training import logprobs
from rollcall_runner.training.trainer import Trainer


def compare(name: str, tokens: int, rounds: int) -> dict[str, Any]:
    batch, figures = workload.mixed_lengths(tokens), {}

    def step(trainer: Trainer, is_measured: bool) -> dict[str, float]:
        with mock.patch.object(logprobs, "_is_measured", lambda _: is_measured):
            return {"entropy": trainer.update(batch).get("train/entropy", 0.0)}

    for logp in ("fused", "native"):
        settings = workload.settings_for(batch, {"logp": logp, "lr": 0.0})
        trainer = Trainer(workload.team(), workload.checkpoint(name), torch.bfloat16, settings)
        steps = {"with": functools.partial(step, trainer, True), "without": functools.partial(step, trainer, False)}
        timed = workload.race(steps, rounds)
        figures[logp] = timed | {"percent_added": 100 * (timed["with"]["ms"] / timed["without"]["ms"] - 1)}
        del trainer, steps
        workload.release_memory()
    return figures


def main() -> None:
    workload.run_command(__doc__, compare, list(workload.MODELS), model="Qwen3-0.6B", rounds=9)


if __name__ == "__main__":
    main()
