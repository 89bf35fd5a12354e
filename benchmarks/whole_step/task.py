"""Defines the one task that both contenders train on, and what each reports of a step."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

SAMPLES_PER_PROMPT, LONGEST_PROMPT, LEARNING_RATE = 8, 320, 1e-6


@dataclass(frozen=True)
class Task:
    folder: Path  # for each contender's own files
    model: Path
    prompts: Path  # JSONL with `question` and `answer`, taken in order
    samples: int
    response_tokens: int  # the most in a reply
    micro_batch_tokens: int
    steps: int
    on_gpu: bool
    engine_share: float  # of the GPU's memory
    stop_ids: list[int]  # a random model draws one so often that lengths are geometric
    kv_cache_bytes: int | None  # fixed where vLLM cannot measure the free memory, since another job is starting

    def questions(self) -> list[str]:
        return [json.loads(line)["question"] for line in self.prompts.read_text().splitlines()]


@dataclass(frozen=True)
class Step:
    ended_at: float
    prompt_tokens: int
    response_tokens: int
    generation_s: float
    training_s: float
    weight_sync_s: float
    idle_share: float | None = None


def reward(completion: str, answer: object) -> float:
    """Scores so that no group ties and neither contender can skip a backward pass, even with random weights."""
    return zlib.crc32(completion.encode()) / 2**32
