"""Tokenises an `sft` row's replies as a rollout would hold them, had the model written them."""

from __future__ import annotations

import itertools
from array import array
from typing import NamedTuple

import numpy as np

from rollcall.spec import UserError
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.template import TemplateRefuses
from rollcall_runner.tasks.data.progress import with_bar
from rollcall_runner.tasks.data.replies import is_learned
from rollcall_runner.tasks.data.table import Table
from rollcall_runner.tasks.prompts import Prompt, chat_fingerprint, tokenize


class Response(NamedTuple):
    ids: list[int]  # all that follows the prompt
    replies: list[tuple[int, int]]  # the loss mask: where each reply starts and stops, with the end of its turn


def response_to(prompt: Prompt, chat: Chat) -> Response:
    response = Response([], [])
    try:
        for are_replies, turns in itertools.groupby(prompt.problem.answer, is_learned):
            start = len(response.ids)
            if are_replies:
                response.ids.extend(chat.reply_ids(prompt.ids + response.ids, next(turns)))
                response.replies.append((start, len(response.ids)))
            else:
                response.ids.extend(chat.between_replies(response.ids, list(turns)))
    except TemplateRefuses as error:
        raise UserError(f"{prompt.problem.place}: {error}") from error
    return response


def response_lengths(table: Table, chat: Chat) -> np.ndarray:
    """Counts each row's tokens after its prompt, and refuses a row that the model could not write."""

    def count() -> array[int]:
        problems = with_bar(table, f"Tokenising the replies of {table.source.path}", len(table))
        return array("i", (len(response_to(tokenize([each], chat)[0], chat).ids) for each in problems))

    return table.remembered(["response lengths", chat_fingerprint(chat), chat.stop_ids], count)
