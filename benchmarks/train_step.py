"""Times a whole Megatron training step with `logp: native` and with `logp: fused`, interleaved, on one GPU.

    python benchmarks/train_step.py [--model Qwen3-1.7B] [--tokens N]

The models have Qwen3's published dimensions and random weights. A step is one packed micro-batch: forward, backward
and Adam.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import tempfile
import time
from importlib import resources
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from rollcall_runner.team import Team
from rollcall_runner.training.batches import Trajectory
from rollcall_runner.training.trainer import Trainer

VOCABULARY = 151_936
SHAPES = {
    "Qwen3-0.6B": {"hidden_size": 1024, "intermediate_size": 3072},
    "Qwen3-1.7B": {"hidden_size": 2048, "intermediate_size": 6144},
}
PROMPT_TOKENS = 128
WARM_UP_STEPS = 3


def save_model(shape: dict[str, int], layers: int, device: torch.device, folder: Path) -> None:
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=layers, tie_word_embeddings=True, **heads, **shape)
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def mixed_lengths(tokens: int) -> list[Trajectory]:
    rng = random.Random(0)
    made: list[Trajectory] = []
    while (room := tokens - sum(map(len, made))) >= PROMPT_TOKENS:
        response = min(rng.randint(128, 1024), room - PROMPT_TOKENS + 1)
        ids = rng.choices(range(VOCABULARY), k=PROMPT_TOKENS + response)
        made.append(Trajectory(ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:], [0.0] * response, rng.choice([-1.0, 1.0])))
    return made


def timed_step(trainer: Trainer, batch: list[Trajectory]) -> dict[str, float]:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    resident, started = torch.cuda.memory_allocated(), time.perf_counter()
    metrics = trainer.update(batch)
    torch.cuda.synchronize()
    return {
        "step_ms": 1000 * (time.perf_counter() - started),
        "logprob_ms": 1000 * metrics["perf/logprob_s"],
        "peak_above_resident_gib": (torch.cuda.max_memory_allocated() - resident) / 2**30,
        "logprob_mean": metrics["train/logprob_mean"],
        "grad_norm": metrics["train/grad_norm"],
    }


def compare(shape: dict[str, int], layers: int, tokens: int, repeats: int) -> dict[str, dict[str, float]]:
    device, batch = torch.device("cuda", 0), mixed_lengths(tokens)
    schema = json.loads((resources.files("rollcall") / "config/schemas/rl-settings.schema.json").read_text())
    settings = {key: setting.get("default") for key, setting in schema["properties"].items()}
    settings |= {"global-batch-size": len(batch), "max-tokens-per-gpu": tokens, "lr": 0.0}
    team = Team(device)
    with tempfile.TemporaryDirectory() as name:
        save_model(shape, layers, device, Path(name))
        trainers = {
            logp: Trainer(team, Path(name), torch.bfloat16, settings | {"logp": logp}) for logp in ("native", "fused")
        }
    rounds = [
        {logp: timed_step(each, batch) for logp, each in trainers.items()} for _ in range(WARM_UP_STEPS + repeats)
    ]
    kept = rounds[WARM_UP_STEPS:]
    return {
        logp: {key: statistics.median(row[logp][key] for row in kept) for key in kept[0][logp]} for logp in trainers
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="Qwen3-0.6B")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    figures = compare(SHAPES[arguments.model], arguments.layers, arguments.tokens, arguments.repeats)
    print(json.dumps(vars(arguments) | {"gpu": torch.cuda.get_device_name()} | figures, indent=2))


if __name__ == "__main__":
    main()
