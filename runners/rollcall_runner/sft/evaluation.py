"""Measures the loss on held-out replies."""

from __future__ import annotations

import itertools
import logging
import time

from rollcall.spec.eval_sets import loss_metric
from rollcall.spec.settings import RlSettings
from rollcall_runner.rl.evaluation import Schedule
from rollcall_runner.sft.stream import written_sample
from rollcall_runner.sft.trainer import SupervisedTrainer
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.prompts import Prompt

log = logging.getLogger(__name__)


class HeldOutLoss(Schedule):
    """Measures the loss on the held-out sets. Every rank makes the same calls, and the first gets the metrics."""

    def __init__(
        self,
        trainer: SupervisedTrainer,
        sets: dict[str, list[Prompt]],
        chat: Chat,
        settings: RlSettings,
        rung: int | None = None,
    ) -> None:
        super().__init__(settings, rung)
        self._trainer, self._sets, self._chat = trainer, sets, chat

    def _run(self, steps_done: int, prefix: str) -> dict[str, float]:
        started = time.perf_counter()
        sums = {name: self._sums(prompts) for name, prompts in self._sets.items()}
        if not (sums and self._trainer.team.is_first):
            return {}
        sums[""] = sum(nats for nats, _ in sums.values()), sum(tokens for _, tokens in sums.values())
        metrics = {loss_metric(name, prefix): nats / tokens for name, (nats, tokens) in sums.items()}
        log.info("Held-out loss after %d steps: %.4f", steps_done, metrics[loss_metric("", prefix)])
        return metrics | {f"{prefix}/seconds": time.perf_counter() - started}

    def _sums(self, prompts: list[Prompt]) -> tuple[float, int]:
        """Returns the prompts' summed loss and their reply tokens.

        It takes a step's worth of rows at a time, so that no micro-batch is larger than the memory estimate has it.
        """
        nats, tokens = 0.0, 0
        for batch in itertools.batched(prompts, self._settings.prompts_per_step):
            samples = [written_sample(prompt, self._chat) for prompt in batch if self._trainer.team.is_first]
            nats += self._trainer.summed_loss(samples)
            tokens += sum(sample.generated_length for sample in samples)
        return nats, tokens
