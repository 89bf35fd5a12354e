"""Writes the files of samples/, one line for each sample."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from rollcall.spec import RunFolder, write_atomically
from rollcall.spec.claims import require_claim
from rollcall.spec.masking import own_masker
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.training.sample import Group, Sample

SAMPLES_VERSION = 1


class SampleFiles:
    def __init__(self, folder: RunFolder, prefix: str, prompts: Sequence[Prompt]) -> None:
        self._folder, self._prefix = folder, prefix
        self._prompts = {prompt.index: prompt for prompt in prompts}

    def write(self, step: int, groups: list[Group]) -> None:
        rows = (_row(step, self._prompts[sample.prompt_index], sample) for group in groups for sample in group)
        text = "".join(json.dumps(own_masker().json(row), default=str) + "\n" for row in rows)
        require_claim(self._folder)
        self._folder.samples.mkdir(exist_ok=True)
        write_atomically(self._folder.samples / f"{self._prefix}-{step:06}.jsonl", text)


def _row(step: int, prompt: Prompt, sample: Sample) -> dict[str, Any]:
    return {
        "version": SAMPLES_VERSION,
        "step": step,
        "prompt_index": prompt.index,
        "messages": prompt.problem.messages,
        "prompt": prompt.text,
        "answer": prompt.problem.answer,
        "completion": sample.text,
        "completion_ids": sample.response_ids,
        "truncated": sample.truncated,
        "reward": sample.reward,
        "advantage": sample.advantage,
        **({"turns": sample.turns, "own": sample.generated_positions.tolist()} if len(sample.turns) > 1 else {}),
        **({"failure": sample.failure} if sample.failure else {}),
    }
