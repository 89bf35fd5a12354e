"""What the loop asks of an engine: token ids in, token ids and log-probs out, and new weights."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

NamedTensors = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Sampling:
    samples_per_prompt: int
    max_response_len: int
    temperature: float
    top_p: float
    top_k: int
    stop_token_ids: list[int]


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, where one came
    logprobs: list[float]  # of each id, under the distribution that it was drawn from
    truncated: bool
    routes: torch.Tensor | None = None  # the experts of each token that went in: [tokens, layers, top k]


class Engine(Protocol):
    ranks: int  # consecutive ranks that share one engine; only the first is asked to generate
    socket: Path | None  # of the server that this rank has started, if any

    def generate(self, prompts: list[list[int]], sampling: Sampling, version: int) -> list[list[Completion]]:
        """Each prompt's completions. `version` counts weight updates: nothing cached may outlive it."""

    def load_weights(self, weights: NamedTensors) -> None:
        """Take all weights, under their Hugging Face names. Every rank calls it."""


def in_groups(completions: list[Completion], sampling: Sampling) -> list[list[Completion]]:
    count = sampling.samples_per_prompt
    return [completions[start : start + count] for start in range(0, len(completions), count)]


def stop_token_ids(model: Path, tokenizer_eos: int | None) -> list[int]:
    """Every id that ends a reply. This is all that rollouts take from generation_config.json."""
    found = [tokenizer_eos]
    for path in (model / "config.json", model / "generation_config.json"):
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        found += ids if isinstance(ids, list) else [ids]
    return sorted({token for token in found if token is not None})
