"""Defines the one task that all contenders train on, and what each reports of a step."""

import json
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path

SAMPLES_PER_PROMPT, LONGEST_PROMPT, LEARNING_RATE = 8, 320, 1e-6
CACHES = ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")
Lengths = list[tuple[int, int]]  # of each sample's prompt and reply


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
    staleness: int = 0  # the most steps by which a token's weights may lag
    patience_s: float = 1800  # for a contender's start, and again for its steps

    def engine_memory(self) -> dict[str, float]:
        """Returns a peer's options of vLLM. With a fixed cache, the share only says how much must be free at first."""
        if self.kv_cache_bytes:
            return {"gpu_memory_utilization": 0.01, "kv_cache_memory_bytes": self.kv_cache_bytes}
        return {"gpu_memory_utilization": self.engine_share}

    def questions(self) -> list[str]:
        return [json.loads(line)["question"] for line in self.prompts.read_text().splitlines()]

    def model_with_stops(self, peer: str) -> Path:
        """Links to the model's files, and makes `stop_ids` its own ends of text, at which any vLLM stops."""
        view = self.folder / peer / "model"  # vLLM's compile cache knows a model by its path, so that stays the same.
        shutil.rmtree(view, ignore_errors=True)
        view.mkdir(parents=True)
        own = self.model / "generation_config.json"
        for file in set(self.model.iterdir()) - {own}:
            (view / file.name).symlink_to(file)
        config = json.loads(own.read_bytes()) if own.exists() else {}
        ends = config.get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends] * (ends is not None)), *self.stop_ids]
        (view / own.name).write_text(json.dumps(config | {"eos_token_id": ends}))
        return view


@dataclass(frozen=True)
class Step:
    ended_at: float
    lengths: Lengths = field(repr=False)
    generation_s: float
    training_s: float
    weight_sync_s: float
    idle_share: float | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(prompt for prompt, _ in self.lengths)

    @property
    def response_tokens(self) -> int:
        return sum(response for _, response in self.lengths)


def reward(completion: str, answer: object) -> float:
    """Scores so that no group ties and no contender can skip a backward pass, even with random weights."""
    return zlib.crc32(completion.encode()) / 2**32
