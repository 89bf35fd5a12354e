"""Turns a `data` setting into problems: chat messages, each with its answer."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall.spec.data_files import meant_file, names_a_file
from rollcall.spec.slips import did_you_mean
from rollcall_runner.hub import HubData, hub_rows
from rollcall_runner.rl.messages import as_messages
from rollcall_runner.rl.tables import READERS, Row, column_name, read_rows
from rollcall_runner.settings import pick


@dataclass(frozen=True)
class DataSource:
    path: str
    split: str
    prompt_key: str
    answer_key: str
    subset: str | None = None
    revision: str | None = None
    system_prompt: str | None = None


@dataclass(frozen=True)
class Problem:
    place: str
    messages: list[dict[str, Any]]
    answer: Any


def data_sources(settings: Mapping[str, Any]) -> list[DataSource]:
    """The training prompts, then any held-out ones, which are read as `data` is unless they say otherwise."""
    data, held_out = settings["data"], settings.get("eval", {}).get("data")
    if not held_out:
        return [pick(DataSource, data)]
    inherited = {key: value for key, value in data.items() if key not in ("subset", "revision")}
    return [pick(DataSource, data), pick(DataSource, inherited | held_out)]


def load_problems(source: DataSource, project: Path) -> list[Problem]:
    file = _local_file(source, project)
    rows = (
        read_rows(file, source.prompt_key)
        if file
        else (
            Row(f"{source.path}, row {n}", row)
            for n, row in enumerate(hub_rows(HubData(source.path, source.split, source.subset, source.revision)), 1)
        )
    )
    problems = [_problem(row, source) for row in rows]
    if not problems:
        raise UserError(f"{file or source.path}: there is no prompt in it. Add a row for each.")
    return problems


def check_dataset(source: DataSource, project: Path, max_prompt_len: int | None = None) -> None:
    """Read what can be read without a download or a library that the login node lacks."""
    file = _local_file(source, project)
    if not file or (file.suffix.lower() == ".parquet" and not importlib.util.find_spec("pyarrow")):
        return
    shortest = min(load_problems(source, project), key=_fewest_tokens)
    if max_prompt_len is not None and (words := _fewest_tokens(shortest)) > max_prompt_len:
        raise UserError(
            f"every prompt is longer than max-prompt-len {max_prompt_len}; the shortest ({shortest.place}) has "
            f"{words} words, and a word is at least one token. Raise max-prompt-len."
        )


def _fewest_tokens(problem: Problem) -> int:
    """Words, since a login node may lack the tokenizer. Chat templates drop parts of the other roles' messages."""
    return sum(len(each["content"].split()) for each in problem.messages if each["role"] in ("system", "user"))


def _local_file(source: DataSource, project: Path) -> Path | None:
    path = project / Path(source.path).expanduser()
    if path.suffix.lower() in READERS and path.is_file():
        return path
    near = None if path.exists() else meant_file(path)
    if near or path.suffix.lower() in READERS:
        raise UserError(f"data file {path} does not exist.{f' Did you mean `{near}`?' if near else ''}")
    if path.exists() or names_a_file(source.path):
        raise UserError(f"data path {path} is not a file that Rollcall reads. Give one of {', '.join(READERS)}.")
    return None


def _problem(row: Row, source: DataSource) -> Problem:
    messages = as_messages(_cell(row, source.prompt_key, "prompt-key"), row.place)
    if source.system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": source.system_prompt}, *messages]
    return Problem(row.place, messages, _cell(row, source.answer_key, "answer-key"))


def _cell(row: Row, key: str, setting: str) -> Any:
    name = key if key in row.values else next((n for n in row.values if column_name(n) == column_name(key)), None)
    outer, _, inner = key.partition(".")
    if name is None and inner and isinstance(row.values.get(outer), dict):
        return _cell(Row(row.place, row.values[outer]), inner, setting)
    if name is None:
        raise UserError(
            f"{row.place}: there is no `{key}`, only {', '.join(map(repr, row.values)) or 'an empty row'}."
            f"{did_you_mean(key, list(row.values))} Add it, or set `data.{setting}`."
        )
    value = row.values[name]
    if value is None or value != value or value == [] or (isinstance(value, str) and not value.strip()):
        raise UserError(f"{row.place}: `{name}` is empty. Fill it in, or remove the row.")
    return value
