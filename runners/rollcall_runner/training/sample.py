"""Defines the one type that a sample has, from its prompt to the loss."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rollcall_runner.rollout.engine import Completion


class Span(NamedTuple):
    """Marks a run of response tokens that the model wrote with one version of its weights."""

    start: int
    stop: int
    version: int = 0


class ToolUse(NamedTuple):
    calls: int = 0
    errors: int = 0  # calls that were answered with an error


@dataclass
class Sample:
    prompt_ids: list[int]
    prompt_index: int = 0  # the prompt's row in its data set
    source: str = ""  # the name of that data set in a mix or among `eval.sets`
    response_ids: list[int] = field(default_factory=list)  # the engine's own ids, and those that an environment added
    generated: list[Span] = field(default_factory=list)  # the loss mask: only these tokens are trained on
    logprobs: list[float] = field(default_factory=list)  # the engine's, of those tokens; empty if it was not asked
    routes: torch.Tensor | None = None  # the engine's experts for each input token: [tokens, layers, top k]
    truncated: bool = False
    turns: list[dict[str, Any]] = field(default_factory=list)  # the response as text, for rewards and people
    reward: float | None = None  # a sample that failed has none
    reward_parts: dict[str, float] = field(default_factory=dict)  # each is logged as reward/NAME
    failed_part: str | None = None
    failure: str | None = None
    tool_use: ToolUse | None = None  # None in a job without tools
    advantage: float = 0.0
    loss_weight: float = 0.0  # of each generated token

    @classmethod
    def of_reply(cls, prompt_ids: list[int], ids: list[int], logprobs: list[float], advantage: float) -> Sample:
        """Builds a sample whose whole response the model wrote."""
        return cls(prompt_ids, response_ids=ids, generated=[Span(0, len(ids))], logprobs=logprobs, advantage=advantage)

    def add_reply(self, completion: Completion, text: str, version: int) -> None:
        start, length = len(self.response_ids), len(completion.ids)
        pieces = [piece for piece in completion.versions or [(0, version)] if piece[0] < length]
        ends = [*(first for first, _ in pieces[1:]), length]
        self.generated += [Span(start + a, start + b, its) for (a, its), b in zip(pieces, ends, strict=True)]
        self.response_ids += completion.ids
        self.logprobs += completion.logprobs
        self.routes, self.truncated = completion.routes, completion.truncated  # the routes cover the history too
        self.turns.append({"role": "assistant", "content": text})

    def add_observation(self, ids: list[int], messages: list[dict[str, Any]]) -> None:
        self.response_ids += ids
        self.turns += messages

    @property
    def text(self) -> str:
        """Gives the last reply."""
        return self.turns[-1]["content"]

    @property
    def input_length(self) -> int:
        """Counts the input tokens. The last token is only a target, and does not go into the model."""
        return len(self.prompt_ids) + len(self.response_ids) - 1

    @property
    def generated_length(self) -> int:
        return sum(span.stop - span.start for span in self.generated)

    @property
    def generated_positions(self) -> np.ndarray:
        """Gives the loss mask as positions in the response."""
        return np.concatenate([np.arange(span.start, span.stop) for span in self.generated])


Group = list[Sample]  # the samples of one prompt
