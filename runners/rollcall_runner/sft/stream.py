"""Stands where a rollout would: it gives the loop the data's replies as samples."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.prompt_queue import PromptQueue
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.prompt_order import prompt_order
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.responses import response_to
from rollcall_runner.training.sample import Group, Sample, Span


def written_sample(prompt: Prompt, chat: Chat) -> Sample:
    """Makes a sample of a row's written reply.

    With an advantage of 1, the policy gradient of an on-policy update is the gradient of the cross-entropy.
    """
    ids, replies = response_to(prompt, chat)
    return Sample(prompt.ids, prompt.index, prompt.source, ids, [Span(*each) for each in replies], advantage=1.0)


class WrittenStream:
    """Streams samples to the first rank, in the order in which an `rl` job takes its prompts."""

    def __init__(
        self, prompts: Sequence[Prompt], chat: Chat, settings: RlSettings, state: Mapping[str, Any], is_first: bool
    ) -> None:
        self._order = prompt_order(prompts, settings.seed, settings.data.shuffle)
        self._chat, self._is_first, self._epoch_size = chat, is_first, len(prompts)
        self._queue = PromptQueue(state, 0)
        self.probes: list[Sample] = []

    def state(self) -> dict[str, Any]:
        return self._queue.state()

    def take(self, count: int) -> tuple[list[Group], dict[str, float]]:
        self._queue.finish(positions := self._queue.begin(count))
        if not self._is_first:
            return [], {}
        samples = [written_sample(prompt, self._chat) for prompt in self._order.run(positions[0], count)]
        return [[sample] for sample in samples], {
            "rollout/epoch": self._queue.taken / self._epoch_size,
            "rollout/response_len_mean": statistics.fmean(sample.generated_length for sample in samples),
        }

    def settle(self) -> None:
        """Does nothing, since no sample is under way between steps."""

    def usage(self, step_s: float, waiting_s: float) -> dict[str, float]:
        return {}


class TrainerAlone:
    """Stands in for a placement where there is no engine: the trainer keeps its GPUs, and syncs no weights."""

    def to_trainer(self) -> None:
        pass

    def to_engine(self) -> None:
        pass
