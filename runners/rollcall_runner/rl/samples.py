"""Scored completions: what the trainer is given, and what the run folder keeps."""

from __future__ import annotations

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from rollcall.spec import write_atomically
from rollcall_runner.rl.prompts import Prompt
from rollcall_runner.rollout.engine import Completion
from rollcall_runner.training.batches import Trajectory

SAMPLES_VERSION = 1


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    completion: Completion
    text: str
    reward: float
    advantage: float

    @property
    def trajectory(self) -> Trajectory:
        """The engine's own ids: the text is for the reward and for people, and is never encoded again."""
        completion = self.completion
        return Trajectory(self.prompt.ids, completion.ids, completion.logprobs, self.advantage, completion.routes)


Group = list[Sample]


def rollout_metrics(groups: list[Group], seconds: float) -> dict[str, float]:
    samples = [sample for group in groups for sample in group]
    lengths = [len(sample.completion.ids) for sample in samples]
    return {
        "rollout/reward_mean": statistics.fmean(sample.reward for sample in samples),
        "rollout/response_len_mean": statistics.fmean(lengths),
        "rollout/truncated_share": statistics.fmean(sample.completion.truncated for sample in samples),
        "rollout/tied_groups": sum(not any(sample.advantage for sample in group) for group in groups),
        "rollout/tokens_per_s": sum(lengths) / seconds,
    }


def write_samples(file: Path, step: int, groups: list[Group]) -> None:
    rows = (
        {
            "version": SAMPLES_VERSION,
            "step": step,
            "prompt_index": sample.prompt.index,
            "messages": sample.prompt.problem.messages,
            "answer": sample.prompt.problem.answer,
            "completion": sample.text,
            "completion_ids": sample.completion.ids,
            "truncated": sample.completion.truncated,
            "reward": sample.reward,
            "advantage": sample.advantage,
        }
        for group in groups
        for sample in group
    )
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, "".join(json.dumps(row, default=str) + "\n" for row in rows))
