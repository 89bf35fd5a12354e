"""Times a whole training step on one GPU: with `logp: fused`, with `logp: native`, and as transformers does it.

    python -m benchmarks.training.step [MODEL] [--tokens N]

A step is forward, backward, gradient clipping and Adam, over sequences of mixed lengths. For Qwen3.5, install
fla-core and causal-conv1d first: without them transformers warns, and runs its slow kernels.
"""

import functools
from typing import Any

import torch
from benchmarks.training import workload
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from rollcall.fit.model_shape import ModelShape
from rollcall_runner.training.sample import Sample
from rollcall_runner.training.trainer import Trainer

HOPPER_PEAK_FLOPS = 989.4e12  # dense bf16, of an H100 SXM or H200


def useful_flops(model: ModelShape, batch: list[Sample]) -> float:
    """Counts a step's FLOPs without padding, the masked half of the attention, or the head for prompt tokens."""
    blocks = model.layers * model.block_without_experts * workload.tokens_in(batch)
    attention = model.attention_blocks * model.heads * model.head_size * sum(each.input_length**2 for each in batch)
    return 6 * (blocks + attention + model.embedding * sum(len(each.response_ids) for each in batch))


def ours(name: str, batch: list[Sample], rounds: int, logp: str) -> dict[str, dict[str, float]]:
    settings = workload.settings_for(batch, {"logp": logp})
    trainer = Trainer(workload.team(), workload.checkpoint(name), torch.bfloat16, settings)

    def step() -> dict[str, float]:
        metrics = trainer.update(batch)
        return {"logprob_ms": 1000 * metrics["perf/logprob_s"], "grad_norm": metrics["train/grad_norm"]}

    return workload.race({logp: step}, rounds)


def padded_batches(batch: list[Sample], most_tokens: int) -> list[dict[str, torch.Tensor]]:
    """Sorts by length and pads on the right, so that SDPA needs no mask and can use flash attention."""
    waiting, made = sorted(batch, key=lambda each: each.input_length, reverse=True), []
    while waiting:
        count = max(most_tokens // waiting[0].input_length, 1)
        members, waiting = waiting[:count], waiting[count:]
        ids = [torch.tensor(each.prompt_ids + each.response_ids) for each in members]
        labels = pad_sequence(ids, batch_first=True, padding_value=-100).cuda()
        made.append({"input_ids": labels.clamp(min=0), "labels": labels})
        labels[:, : workload.PROMPT_TOKENS] = -100
    return made


def theirs(name: str, batch: list[Sample], rounds: int, dtype: torch.dtype) -> dict[str, dict[str, float]]:
    """Times transformers. With fp32 it uses mixed precision and master weights, as we do; with bf16 it has none."""
    model = AutoModelForCausalLM.from_pretrained(workload.checkpoint(name), attn_implementation="sdpa")
    model.cuda().to(dtype).train()
    adam = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step(parts: list[dict[str, torch.Tensor]]) -> None:
        for part in parts:
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
                loss = model(**part, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()

    steps = {f"transformers {dtype} by {most}": padded_batches(batch, most) for most in (4096, 8192)}
    return workload.race({label: functools.partial(step, parts) for label, parts in steps.items()}, rounds)


def compare(name: str, tokens: int, rounds: int) -> dict[str, Any]:
    batch = workload.mixed_lengths(tokens)
    figures = {}
    for logp in ("fused", "native"):
        figures |= ours(name, batch, rounds, logp)
        workload.release_memory()
    for dtype in (torch.float32, torch.bfloat16):
        figures |= theirs(name, batch, rounds, dtype)
        workload.release_memory()
    flops = useful_flops(ModelShape.of(workload.config_of(name)), batch)
    return {label: row | {"mfu": flops / (row["ms"] / 1000) / HOPPER_PEAK_FLOPS} for label, row in figures.items()}


def main() -> None:
    dense = [name for name, config in workload.MODELS.items() if "num_experts" not in config]
    workload.run_command(__doc__, compare, dense, model="Qwen3-1.7B", rounds=5)


if __name__ == "__main__":
    main()
