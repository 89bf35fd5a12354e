"""Recorded sessions. A request's history is what was recorded, never what a model wrote, so all arms get the same."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall_runner.rl.dataset import DataSource, Problem, check_dataset, load_problems
from rollcall_runner.rl.tables import READERS
from rollcall_runner.settings import pick


@dataclass(frozen=True)
class SessionSource:
    data: DataSource
    rows_per_session: int
    sessions: int | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> SessionSource:
        return pick(cls, {**settings, "data": pick(DataSource, settings["data"])})


Session = list[Problem]  # its turns; one that is not scored has no answer


def load_sessions(source: SessionSource, project: Path) -> list[Session]:
    rows, size = load_problems(source.data, project), source.rows_per_session
    count = source.sessions or max(1, len(rows) // size)
    if count * size > len(rows):
        raise UserError(
            f"{count} session(s) of {size} row(s) need {count * size} rows, but {source.data.path} has {len(rows)}. "
            "Lower `sessions` or `rows-per-session`."
        )
    return [_session(rows[start : start + size]) for start in range(0, count * size, size)]


def check_sessions(source: SessionSource, project: Path) -> None:
    """Read what can be read without a download or a library that the login node lacks."""
    suffix = Path(source.data.path).suffix.lower()
    if suffix in READERS and (suffix != ".parquet" or importlib.util.find_spec("pyarrow")):
        load_sessions(source, project)
    else:
        check_dataset(source.data, project)


def _session(rows: list[Problem]) -> Session:
    history: list[dict[str, Any]] = []
    turns = []
    for row in rows:
        # Chat templates take a system message only at the start.
        for message in row.messages[1:] if history and row.messages[0]["role"] == "system" else row.messages:
            if message["role"] == "assistant" and history:
                turns.append(Problem(row.place, list(history), None))
            history.append(message)
        turns.append(Problem(row.place, list(history), row.answer))
        history.append({"role": "assistant", "content": str(row.answer)})
    return turns
