"""Writes the files of samples/, one line for each sample."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from rollcall.spec import RunFolder, write_atomically
from rollcall.spec.claims import claimed
from rollcall.spec.masking import own_masker
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.training.sample import Group, Sample

SAMPLES_VERSION = 1


class SampleFiles:
    def __init__(self, folder: RunFolder, prefix: str, prompt_of: Callable[[Sample], Prompt]) -> None:
        self._folder, self._prefix, self._prompt_of = folder, prefix, prompt_of

    def write(self, step: int, groups: list[Group]) -> None:
        prompts = (self._prompt_of(group[0]) for group in groups)
        rows = (_row(step, prompt, sample) for prompt, group in zip(prompts, groups, strict=True) for sample in group)
        text = "".join(json.dumps(own_masker().json(row), default=str) + "\n" for row in rows)
        with claimed(self._folder):
            self._folder.samples.mkdir(exist_ok=True)
            write_atomically(self._folder.samples / f"{self._prefix}-{step:06}.jsonl", text)


def _row(step: int, prompt: Prompt, sample: Sample) -> dict[str, Any]:
    return {
        "version": SAMPLES_VERSION,
        "step": step,
        "prompt_index": prompt.index,
        **({"source": prompt.source} if prompt.source else {}),
        "messages": prompt.problem.messages,
        "prompt": prompt.text,
        "answer": prompt.problem.answer,
        "completion": sample.text,
        "completion_ids": sample.response_ids,
        **({"written_by": sample.generated} if any(span.version != step for span in sample.generated) else {}),
        "truncated": sample.truncated,
        "reward": sample.reward,
        "advantage": sample.advantage,
        **({"reward_parts": sample.reward_parts} if sample.reward_parts else {}),
        **({"turns": sample.turns, "own": sample.generated_positions.tolist()} if len(sample.turns) > 1 else {}),
        **({"failure": sample.failure} if sample.failure else {}),
    }
