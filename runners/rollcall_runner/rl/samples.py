"""Scored completions: what the trainer is given, and what the run folder keeps."""

from __future__ import annotations

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import torch

from rollcall.spec import RunFolder, write_atomically
from rollcall.spec.claims import require_claim
from rollcall.spec.masking import own_masker
from rollcall_runner.rl.messages import Messages
from rollcall_runner.rl.prompts import Prompt
from rollcall_runner.rollout.engine import Completion
from rollcall_runner.training.batches import Trajectory

SAMPLES_VERSION = 1


@dataclass
class Sample:
    prompt: Prompt
    wants_logprobs: bool = True
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    own: list[int] = field(default_factory=list)  # the places in `ids` that the model wrote
    logprobs: list[float] = field(default_factory=list)  # of those, if it wants them
    routes: torch.Tensor | None = None
    truncated: bool = False
    turns: Messages = field(default_factory=list)
    reward: float = 0.0  # it means nothing where the sample has a failure
    advantage: float = 0.0
    failed_part: str | None = None
    failure: str | None = None

    def add_reply(self, completion: Completion, text: str) -> None:
        self.own += range(len(self.ids), len(self.ids) + len(completion.ids))
        self.ids += completion.ids
        self.logprobs += completion.logprobs if self.wants_logprobs else []
        self.routes, self.truncated = completion.routes, completion.truncated  # the routes cover the history too
        self.turns.append({"role": "assistant", "content": text})

    def add_answer(self, ids: list[int], messages: Messages) -> None:
        self.ids += ids
        self.turns += messages

    @property
    def text(self) -> str:
        """Of the last reply."""
        return self.turns[-1]["content"]

    @property
    def trajectory(self) -> Trajectory:
        """The engine's own ids: the text is for the reward and for people, and is never encoded again."""
        return Trajectory(self.prompt.ids, self.ids, self.logprobs, self.advantage, self.routes, own=self.own)


Group = list[Sample]


def mean_reward(samples: list[Sample]) -> float:
    """A sample that failed has no score: as 0 it would read as a bad reply, or beat every negative reward."""
    return statistics.fmean(sample.reward for sample in samples if not sample.failure)


def is_tied(group: Group) -> bool:
    return not any(sample.advantage for sample in group)


@dataclass(frozen=True)
class Draw:
    """A group for each of some prompts."""

    groups: list[Group]
    generating_s: float = 0.0  # until the last reply
    scoring_s: float = 0.0  # after it
    retries: int = 0

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]


@dataclass(frozen=True)
class Rollout:
    """A step's draw, then any that were made to replace its tied groups."""

    draws: list[Draw]
    staleness: int  # updates that the trainer is ahead of the weights that wrote it

    @property
    def groups(self) -> list[Group]:
        """To train on. Tied groups stay where nothing replaces them, so that the batch keeps its size."""
        spares = (group for draw in self.draws[1:] for group in draw.groups if not is_tied(group))
        return [next(spares, group) if is_tied(group) else group for group in self.draws[0].groups]

    def metrics(self) -> dict[str, float]:
        """The means are of the first draw, since leaving out the tied groups would pull them to the middle."""
        first, everything = self.draws[0].samples, [sample for draw in self.draws for sample in draw.samples]
        tied = sum(map(is_tied, self.groups))
        seconds = sum(draw.generating_s for draw in self.draws)
        replies = [sum(turn["role"] == "assistant" for turn in sample.turns) for sample in first]
        return {
            "rollout/reward_mean": mean_reward(first if any(not s.failure for s in first) else everything),
            "rollout/response_len_mean": statistics.fmean(len(sample.own) for sample in first),
            "rollout/truncated_share": statistics.fmean(sample.truncated for sample in first),
            "rollout/turns_mean": statistics.fmean(replies),
            "rollout/tied_groups": tied,
            "rollout/replaced_groups": sum(map(is_tied, self.draws[0].groups)) - tied,
            "rollout/tokens_per_s": sum(len(sample.own) for sample in everything) / seconds,
            "rollout/retries": sum(draw.retries for draw in self.draws),
            "rollout/reward_failures": sum(sample.failed_part == "reward" for sample in everything),
            "rollout/environment_failures": sum(sample.failed_part == "environment" for sample in everything),
            "rollout/staleness": self.staleness,
        }


def write_samples(file: Path, step: int, groups: list[Group]) -> None:
    rows = (
        {
            "version": SAMPLES_VERSION,
            "step": step,
            "prompt_index": sample.prompt.index,
            "messages": sample.prompt.problem.messages,
            "prompt": sample.prompt.text,
            "answer": sample.prompt.problem.answer,
            "completion": sample.text,
            "completion_ids": sample.ids,
            "truncated": sample.truncated,
            "reward": None if sample.failure else sample.reward,
            "advantage": sample.advantage,
            **({"turns": sample.turns, "own": sample.own} if len(sample.turns) > 1 else {}),
            **({"failure": sample.failure} if sample.failure else {}),
        }
        for group in groups
        for sample in group
    )
    require_claim(RunFolder(file.parents[1]))
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, "".join(json.dumps(own_masker().json(row), default=str) + "\n" for row in rows))
