"""Reads recorded sessions. A request's history is the recorded one, never a model's, so all arms get the same."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcall.fit.serving_limits import fixed_positions
from rollcall.spec import UserError
from rollcall.spec.settings import ReplaySettings
from rollcall_runner.models.files import read_config
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.loading import auto_tokenizer
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.prompts import Prompt, tokenize

Session = list[Problem]  # its turns; one that is not scored has no answer


def as_sessions(rows: list[Problem], settings: ReplaySettings) -> list[Session]:
    size = settings.rows_per_session
    count = settings.sessions or max(1, len(rows) // size)
    if count * size > len(rows):
        raise UserError(
            f"{count} session(s) of {size} row(s) need {count * size} rows, but {settings.data.path} has {len(rows)}. "
            "Lower `sessions` or `rows-per-session`."
        )
    return [_session(rows[start : start + size]) for start in range(0, count * size, size)]


def session_prompts(sessions: list[Session], model: Path, chat: Chat, max_tokens: int) -> list[list[Prompt]]:
    """Renders each turn as the engine will read it."""
    if not chat.template:
        raise UserError(f"the model in {model} has no chat template to write sessions with. Choose an instruct model.")
    positions = fixed_positions(read_config(model / "config.json"))
    prompts = [tokenize(session, chat) for session in sessions]
    served = auto_tokenizer(model)  # prompts go as text, and vLLM loads the class that the config names
    for prompt in (prompt for session in prompts for prompt in session):
        place, length = prompt.problem.place, len(prompt.ids)
        if positions and length + max_tokens > positions:
            raise UserError(
                f"{place}: {length} tokens of history + max-response-len {max_tokens} do not fit the model's "
                f"{positions} positions. Lower `rows-per-session` or `max-response-len`."
            )
        if served.encode(prompt.text, add_special_tokens=False) != prompt.ids:
            raise UserError(
                f"{place}: {type(served).__name__}, which vLLM would load, splits it otherwise than {model}'s "
                "tokenizer.json. Set `tokenizer_class` to PreTrainedTokenizerFast in a copy's tokenizer_config.json."
            )
    return prompts


def _session(rows: list[Problem]) -> Session:
    history: list[dict[str, Any]] = []
    turns = []
    for row in rows:
        # Chat templates take a system message only at the start.
        for message in row.messages[1:] if history and row.messages[0]["role"] == "system" else row.messages:
            if message["role"] == "assistant" and history:
                turns.append(Problem(row.place, list(history), None))
            history.append(message)
        turns.append(replace(row, messages=list(history)))
        history.append({"role": "assistant", "content": row.spellings[0] if row.spellings else str(row.answer)})
    return turns
