"""Tokenised prompts, and which of them each step uses."""

from __future__ import annotations

import logging
import random
from dataclasses import dataclass
from typing import Any

import jinja2

from rollcall.spec import UserError
from rollcall_runner.rl.dataset import Problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    index: int  # the row of the data set, from 0
    ids: list[int]
    problem: Problem


def tokenize(problems: list[Problem], tokenizer: Any, max_prompt_len: int) -> list[Prompt]:
    templated = tokenizer.chat_template is not None
    if not templated:
        log.info("The model has no chat template: prompts go in as plain text.")
    texts = [_render(problem, tokenizer) if templated else _plain(problem) for problem in problems]
    all_ids = tokenizer(texts, add_special_tokens=not templated)["input_ids"]
    prompts = [
        Prompt(index, ids, problem)
        for index, (ids, problem) in enumerate(zip(all_ids, problems, strict=True))
        if len(ids) <= max_prompt_len
    ]
    if not prompts:
        raise UserError(
            f"every prompt is longer than max-prompt-len {max_prompt_len}; the shortest has "
            f"{min(map(len, all_ids))} tokens. Raise max-prompt-len."
        )
    if left_out := len(problems) - len(prompts):
        log.warning(
            "%d of %d prompts pass max-prompt-len %d and are left out.", left_out, len(problems), max_prompt_len
        )
    return prompts


def _render(problem: Problem, tokenizer: Any) -> str:
    try:
        return tokenizer.apply_chat_template(problem.messages, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise UserError(f"{problem.place}: the model's chat template refuses these messages: {error}") from error


def _plain(problem: Problem) -> str:
    return "\n\n".join(message["content"] for message in problem.messages)


class PromptOrder:
    """A function of the step alone, so a resumed run sees the prompts of an unbroken one."""

    def __init__(self, prompts: list[Prompt], per_step: int, seed: int, shuffle: bool) -> None:
        self._prompts = prompts
        self._per_step = per_step
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order: list[Prompt] = []

    def for_step(self, step: int) -> list[Prompt]:
        return [self._at(position) for position in range(step * self._per_step, (step + 1) * self._per_step)]

    def spares(self, step: int, number: int) -> list[Prompt]:
        """A further step's worth, picked apart from the order, so that later steps do not depend on the rewards."""
        chance = random.Random(f"{self._seed}/{step}+{number}")
        enough = len(self._prompts) >= self._per_step
        return (chance.sample if enough else chance.choices)(self._prompts, k=self._per_step)

    def _at(self, position: int) -> Prompt:
        epoch, offset = divmod(position, len(self._prompts))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(self._prompts)
            if self._shuffle:
                random.Random(f"{self._seed}/{epoch}").shuffle(self._order)
        return self._order[offset]
