"""Scored completions: what the trainer is given, and what the run folder keeps."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rollcall.spec import write_atomically
from rollcall_runner.rl.advantages import group_advantages
from rollcall_runner.rl.prompts import Prompt
from rollcall_runner.rl.rewards import Reward, score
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
        return Trajectory(self.prompt.ids, self.completion.ids, self.completion.logprobs, self.advantage)


Group = list[Sample]


@dataclass(frozen=True)
class Scorer:
    reward: Reward
    decode: Callable[[list[int]], str]

    def __call__(self, prompt: Prompt, completions: list[Completion]) -> Group:
        texts = [self.decode(completion.ids) for completion in completions]
        rewards = [score(self.reward, text, prompt.problem) for text in texts]
        scored = zip(completions, texts, rewards, group_advantages(rewards), strict=True)
        return [Sample(prompt, *parts) for parts in scored]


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


def write_samples(folder: Path, step: int, groups: list[Group]) -> None:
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
    folder.mkdir(exist_ok=True)
    write_atomically(folder / f"step-{step:06}.jsonl", "".join(json.dumps(row, default=str) + "\n" for row in rows))
