"""Gives the training benchmarks Qwen's published dimensions with random weights, batches, and a clock."""

import argparse
import functools
import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rollcall.spec.settings import RlSettings
from rollcall_runner.runtime.hardware import avoid_fragmentation
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.sample import Sample

VOCABULARY = 151_936
TINY = "tiny"  # the only model that runs without a GPU, to try a command
PROMPT_TOKENS, LONGEST_RESPONSE = 128, 1024
_QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
_8B = {"num_hidden_layers": 36, "num_attention_heads": 32}
_MOE = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN2 = {"model_type": "qwen2", "num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2}
_QWEN3_5 = {"vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 4}
_QWEN3_5 |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "linear_conv_kernel_dim": 4}
_QWEN3_5 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_QWEN3_5 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "tie_word_embeddings": True},
    "Qwen3-1.7B": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144, "tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12_288} | _8B,
    "Qwen2.5-1.5B": _QWEN2 | {"hidden_size": 1536, "intermediate_size": 8960, "tie_word_embeddings": True},
    "Qwen3.5-4-layers": {"model_type": "qwen3_5", "text_config": _QWEN3_5, "vision_config": {"depth": 1}},
    "30B-A3B-2-layers": _MOE | {"num_hidden_layers": 2},
    "30B-A3B-4-layers": _MOE | {"num_hidden_layers": 4},
    TINY: _QWEN3 | {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8},
}
_WARM_UP_ROUNDS = 2
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def team() -> Team:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    avoid_fragmentation(device)
    return Team(device)


def config_of(name: str) -> dict[str, Any]:
    return {"vocab_size": VOCABULARY, "head_dim": 128} | MODELS[name]


@functools.cache
def checkpoint(name: str) -> Path:
    if name != TINY and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU.")
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in MODELS[name] else AutoModelForCausalLM
    with team().device:
        model = kind.from_config(AutoConfig.for_model(**config_of(name)), dtype=torch.bfloat16)
    model.save_pretrained(Path(_scratch.name, name))
    return Path(_scratch.name, name)


def mixed_lengths(tokens: int) -> list[Sample]:
    rng = random.Random(0)
    made: list[Sample] = []
    while (room := tokens - tokens_in(made)) >= PROMPT_TOKENS:
        response = min(rng.randint(128, LONGEST_RESPONSE), room - PROMPT_TOKENS + 1)
        ids = rng.choices(range(VOCABULARY), k=PROMPT_TOKENS + response)
        made.append(
            Sample.of_reply(ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:], [0.0] * response, rng.choice([-1.0, 1.0]))
        )
    return made


def tokens_in(batch: list[Sample]) -> int:
    return sum(sample.input_length for sample in batch)


def settings_for(batch: list[Sample], changes: dict[str, Any]) -> RlSettings:
    """Gives the schema's defaults, with the batch as one micro-batch."""
    lengths = {"max-prompt-len": PROMPT_TOKENS, "max-response-len": LONGEST_RESPONSE}
    return RlSettings(lengths | {"global-batch-size": len(batch), "max-tokens-per-gpu": tokens_in(batch)} | changes)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def race(steps: dict[str, Callable[[], Any]], rounds: int) -> dict[str, dict[str, float]]:
    """Returns each step's medians over interleaved rounds. A step may return figures of its own."""
    rows = [{name: _timed(step) for name, step in steps.items()} for _ in range(_WARM_UP_ROUNDS + rounds)]
    kept = rows[_WARM_UP_ROUNDS:]
    return {name: {key: statistics.median(row[name][key] for row in kept) for key in kept[0][name]} for name in steps}


def _timed(step: Callable[[], Any]) -> dict[str, float]:
    if not torch.cuda.is_available():
        started, figures = time.perf_counter(), step() or {}
        return {"ms": 1000 * (time.perf_counter() - started)} | figures
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    resident, started = torch.cuda.memory_allocated(), time.perf_counter()
    figures = step() or {}
    torch.cuda.synchronize()
    milliseconds = 1000 * (time.perf_counter() - started)
    return {"ms": milliseconds, "gib_above_resident": (torch.cuda.max_memory_allocated() - resident) / 2**30} | figures


def run_command(
    description: str | None,
    compare: Callable[[str, int, int], dict[str, Any]],
    models: list[str],
    model: str,
    rounds: int,
) -> None:
    """Runs a comparison as the command line asks, and prints its figures. `model` and `rounds` are the defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=models, default=model)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--rounds", type=int, default=rounds)
    arguments = parser.parse_args()
    figures = compare(arguments.model, arguments.tokens, arguments.rounds)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(json.dumps(vars(arguments) | {"gpu": gpu} | figures, indent=1))
