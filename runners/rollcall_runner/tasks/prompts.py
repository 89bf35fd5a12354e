"""Tokenises prompts, and chooses those of each step."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass

from rollcall.spec import UserError
from rollcall_runner.tasks.chat.codec import Chat, TemplateRefuses
from rollcall_runner.tasks.data.dataset import Problem

_BATCH = 1024


@dataclass(frozen=True)
class Prompt:
    index: int  # the row of the data set, from 0
    ids: list[int]
    problem: Problem
    text: str = ""  # as the chat template has rendered it


def tokenize(problems: list[Problem], chat: Chat) -> list[Prompt]:
    """Tokenises the problems. Rows with the same messages share one text and one list of ids."""
    rendered: dict[int, str] = {}
    first_rows: dict[str, int] = {}
    rows = [first_rows.setdefault(json.dumps(each.messages, default=str), n) for n, each in enumerate(problems)]
    for row in first_rows.values():
        try:
            rendered[row] = chat.prompt_text(problems[row].messages)
        except TemplateRefuses as error:
            raise UserError(f"{problems[row].place}: {error}") from error
    texts = list(rendered.values())
    batches = (chat.encode(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH))
    ids = dict(zip(rendered, (each for batch in batches for each in batch), strict=True))
    for row, its_ids in ids.items():
        if fault := chat.fault_of(its_ids):
            raise UserError(f"{problems[row].place}: {fault}")
    return [Prompt(index, ids[row], problems[index], rendered[row]) for index, row in enumerate(rows)]


class PromptOrder:
    """Orders prompts by the seed alone, so that a resumed run sees the prompts of an unbroken one."""

    def __init__(self, prompts: list[Prompt], seed: int, shuffle: bool) -> None:
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order: list[Prompt] = []

    def run(self, start: int, count: int) -> list[Prompt]:
        return [self._at(position) for position in range(start, start + count)]

    def spares(self, name: str, count: int) -> list[Prompt]:
        """Picks extra prompts independently of the order, so that later steps do not depend on the rewards."""
        chance = random.Random(f"{self._seed}/{name}")
        return (chance.sample if len(self._prompts) >= count else chance.choices)(self._prompts, k=count)

    def _at(self, position: int) -> Prompt:
        epoch, offset = divmod(position, len(self._prompts))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(self._prompts)
            if self._shuffle:
                random.Random(f"{self._seed}/{epoch}").shuffle(self._order)
        return self._order[offset]
