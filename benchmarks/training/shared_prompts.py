"""Times the training phase on one GPU with each prompt trained once, and with a copy of it for each sample.

    python -m benchmarks.training.shared_prompts [MODEL] [--tokens N]

There are as many prompts as give about N response tokens, and `max-tokens-per-gpu` has its default.
"""

import functools
import random
from typing import Any

import torch
from benchmarks.training import workload

from rollcall.spec.settings import RlSettings
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer

# tokens in a prompt, samples of it, and tokens in a reply; the last is about the least that is shared
SHAPES = [(4096, 16, 256), (1024, 8, 512), (160, 8, 512), (160, 2, 512)]


def groups_of(prompt_length: int, samples: int, reply_length: int, tokens: int) -> list[Sample]:
    ids = functools.partial(random.Random(0).choices, range(workload.VOCABULARY))
    prompts = [ids(k=prompt_length) for _ in range(max(tokens // (samples * reply_length), 1))]
    return [
        Sample.of_reply(prompt, ids(k=reply_length), [0.0] * reply_length, (-1.0) ** number)
        for prompt in prompts
        for number in range(samples)
    ]


def compare(name: str, tokens: int, rounds: int) -> dict[str, Any]:
    batches = {"{} + {} x {}".format(*shape): groups_of(*shape, tokens) for shape in SHAPES}
    settings = RlSettings({"global-batch-size": max(map(len, batches.values())), "lr": 1e-12})
    trainer = Trainer(workload.team(), workload.checkpoint(name), torch.bfloat16, settings)
    limits = {"shared": trainer.policy.longest_shared, "apart": 0}

    def step(batch: list[Sample], longest_shared: float) -> dict[str, float]:
        trainer.policy.longest_shared = longest_shared
        metrics = trainer.update(batch)
        return {"logprob_mean": metrics["train/logprob_mean"], "grad_norm": metrics["train/grad_norm"]}

    figures = {}
    for label, batch in batches.items():
        rows = workload.race({way: functools.partial(step, batch, limit) for way, limit in limits.items()}, rounds)
        figures[label] = {"times_as_fast": rows["apart"]["ms"] / rows["shared"]["ms"], **rows}
    return figures


if __name__ == "__main__":
    workload.run_command(__doc__, compare, list(workload.MODELS), model="Qwen3-0.6B", rounds=3)
