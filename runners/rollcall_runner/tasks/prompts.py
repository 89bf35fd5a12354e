"""Renders and tokenises prompts. Those for training stay on disk until a step takes them."""

from __future__ import annotations

import bisect
import itertools
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollcall.spec import UserError
from rollcall.spec.fingerprints import file_hash
from rollcall_runner.tasks.chat.codec import Chat, TemplateRefuses
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.data.progress import with_bar
from rollcall_runner.tasks.data.table import Table

_BATCH_CHARACTERS = 2**16  # the tokenizer takes some hundred bytes for each token of a batch
_BATCH_ROWS = 64
_REMEMBERED_PROMPTS = 2**16


@dataclass(frozen=True)
class Prompt:
    index: int  # the row, from 0; those of a mix's sources are counted on from one to the next
    ids: list[int]
    problem: Problem
    text: str = ""  # as the chat template has rendered it
    source: str = ""  # its name in a mix or among `eval.sets`


def tokenize(problems: list[Problem], chat: Chat, first_index: int = 0, source: str = "") -> list[Prompt]:
    """Tokenises the problems. Rows with the same messages share one text and one list of ids."""
    rendered: dict[int, str] = {}
    first_rows: dict[str, int] = {}
    rows = [first_rows.setdefault(json.dumps(each.messages, default=str), n) for n, each in enumerate(problems)]
    for row in first_rows.values():
        try:
            rendered[row] = chat.prompt_text(problems[row].messages)
        except TemplateRefuses as error:
            raise UserError(f"{problems[row].place}: {error}") from error
    ids: dict[int, list[int]] = {}
    starts = dict(zip(rendered, itertools.accumulate(map(len, rendered.values()), initial=0), strict=False))
    for _, grouped in itertools.groupby(rendered, lambda row: starts[row] // _BATCH_CHARACTERS):
        batch = list(grouped)
        ids.update(zip(batch, _encoded([(problems[row].place, rendered[row]) for row in batch], chat), strict=True))
    for row, its_ids in ids.items():
        if fault := chat.fault_of(its_ids):
            raise UserError(f"{problems[row].place}: {fault}")
    return [Prompt(first_index + n, ids[row], problems[n], rendered[row], source) for n, row in enumerate(rows)]


def prompt_lengths(table: Table, chat: Chat) -> np.ndarray:
    """Counts each row's tokens, and refuses a row that the model could not read."""

    def count() -> array[int]:
        keys, lengths, known = table.prompt_keys(), array("i"), dict[int, int]()
        rows = iter(with_bar(range(len(table)), f"Tokenising {table.source.path}", len(table)))
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            its_keys = keys[batch].tolist()
            if len(known) > _REMEMBERED_PROMPTS:
                known.clear()
            new = {row: key for row, key in zip(batch, its_keys, strict=True) if key not in known}
            prompts = tokenize([table[row] for row in new], chat)
            known.update(zip(new.values(), (len(prompt.ids) for prompt in prompts), strict=True))
            lengths.extend(known[key] for key in its_keys)
        return lengths

    return table.remembered(["lengths", chat_fingerprint(chat)], count)


class SourcePrompts(Sequence[Prompt]):
    """Holds the prompts of one source that are trained on."""

    def __init__(self, table: Table, rows: np.ndarray, chat: Chat, first_index: int) -> None:
        self.source, self.first_index = table.source, first_index
        self._table, self._rows, self._chat = table, rows, chat

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Prompt:  # type: ignore[override]
        row = int(self._rows[number])
        return tokenize([self._table[row]], self._chat, self.first_index + row, self.source.name)[0]

    def without_ids(self, index: int) -> Prompt:
        problem = self._table[index - self.first_index]
        return Prompt(index, [], problem, self._chat.prompt_text(problem.messages), self.source.name)


class TrainingPrompts(Sequence[Prompt]):
    """Holds the prompts of all sources, one source after another."""

    def __init__(self, parts: list[SourcePrompts]) -> None:
        self.parts = parts
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Prompt:  # type: ignore[override]
        number = range(len(self))[number]
        part = bisect.bisect_right(self._starts, number) - 1
        return self.parts[part][number - self._starts[part]]

    def without_ids(self, index: int) -> Prompt:
        """Gives a prompt for the files of samples, which are written while the GPU waits."""
        return next(part for part in reversed(self.parts) if part.first_index <= index).without_ids(index)


def _encoded(texts: list[tuple[str, str]], chat: Chat) -> list[list[int]]:
    """Tokenises texts, each given after its place, and names the place of one that the tokenizer refuses."""
    try:
        return chat.encode([text for _, text in texts])
    except Exception as error:  # the tokenizers library raises the bare class
        if len(texts) > 1:
            return [_encoded([each], chat)[0] for each in texts]
        fix = "Correct the row, or remove it."
        raise UserError(f"{texts[0][0]}: the tokenizer refuses the prompt ({error}). {fix}") from error


def chat_fingerprint(chat: Chat) -> list[object]:
    """Describes all that the tokens depend on, alike under the login node's libraries and the image's."""
    tokenizer = chat.tokenizer
    file = Path(tokenizer.name_or_path, "tokenizer.json")
    vocabulary = file_hash(file) if file.is_file() else tokenizer.get_vocab()
    added = [[number, token.content, token.special] for number, token in sorted(tokenizer.added_tokens_decoder.items())]
    template = chat.template.inputs if chat.template else chat.prompt_text([])
    return [vocabulary, added, tokenizer.special_tokens_map, template, chat.embedding_rows]
