"""Turns a `data` setting into problems: chat messages, each with its answer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall.spec.latex import swallowed_latex
from rollcall.spec.typos import did_you_mean
from rollcall_runner.models.hub import HubData, hub_rows
from rollcall_runner.tasks.data.arrow_rows import BATCH_ROWS, arrow_rows
from rollcall_runner.tasks.data.columns import fix_for_column
from rollcall_runner.tasks.data.messages import Messages, as_messages, read_messages, refuse_given_answer
from rollcall_runner.tasks.data.progress import bars_on_terminal
from rollcall_runner.tasks.data.replies import answer_turns, checked_turns, split_conversation
from rollcall_runner.tasks.data.rows import DEEPEST_VALUE, Row, WrittenFloat, column_name, label, too_deep
from rollcall_runner.tasks.data.sources import DEFAULT_SPLITS, DataSource, Files, local_files
from rollcall_runner.tasks.data.tables import read_rows

_LONGEST_TEXT = 16_000_000  # characters


@dataclass(frozen=True)
class Problem:
    place: str
    messages: list[dict[str, Any]]
    answer: Any  # in `sft`, the messages from the first reply to learn to the last
    spellings: list[str] = field(default_factory=list)  # each text that the answer offers, as its file has it
    decimal_comma: bool = False
    row: dict[str, Any] = field(default_factory=dict)  # all its columns, as they were read
    reward: str | None = None  # None for the job's
    is_text: bool = False  # its file has the prompt as text, and not as messages


def load_problems(source: DataSource, project: Path, needs_answer: bool = True) -> list[Problem]:
    return list(read_problems(source, project, needs_answer))


def read_problems(source: DataSource, project: Path, needs_answer: bool = True) -> Iterator[Problem]:
    """Yields a data source's problems.

    Without `needs_answer`, a row that has no answer gets None, unless `answer-key` names a column.
    """
    if files := local_files(source, project):
        rows = _in_split(lambda: _in_subset(_rows_of(files, source), source.subset), source, files)
    else:
        rows = arrow_rows(source.path, hub_table(source).with_format("arrow").iter(BATCH_ROWS))
    row = None
    for row in rows:
        if source.has_replies:
            yield _example(row, source, bool(files))
        else:
            yield _problem(row, source, bool(files), needs_answer)
    if row is None:
        where = f"its subset `{source.subset}`" if source.subset else "it"
        raise UserError(f"{files.root if files else source.path}: there is no prompt in {where}. Add a row for each.")


def hub_table(source: DataSource) -> Any:
    with bars_on_terminal():
        return hub_rows(HubData(source.path, source.split, source.subset, source.revision))


def _rows_of(files: Files, source: DataSource) -> Iterator[Row]:
    return (row for file in files.paths for row in read_rows(file, source.prompt_key))


def _in_subset(rows: Iterator[Row], subset: str | None) -> Iterator[Row]:
    """Yields the rows of one subset.

    A file without that column is taken whole, so that a copy of a Hub data set can stand in for it.
    """
    for row in rows:
        column = _column(row, "subset") if subset else None
        if column is None or label(row.values[column]) == label(subset):
            yield row


def _in_split(rows: Callable[[], Iterator[Row]], source: DataSource, files: Files) -> Iterator[Row]:
    """Yields the rows of the source's split.

    A file of one split, or without that column, is taken whole, unless another split is asked for by name.
    """
    wanted, firsts, file = label(source.split), dict[str, str](), files.root
    takes_any = wanted in DEFAULT_SPLITS or files.are_of_split
    for row in rows():
        split = label(row.values.get(_column(row, "split") or "") or "")
        firsts.setdefault(split, row.place)
        if split == wanted or (not split and takes_any):
            yield row
    if "" in firsts and len(firsts) > 1:
        raise UserError(f"{firsts['']}: the row has no `split`, which others have. Fill it in.")
    if not firsts or wanted in firsts or ("" in firsts and takes_any):
        return
    if len(firsts) == 1 and takes_any:
        yield from rows()
    elif "" in firsts:
        fix = "Remove `split`, or add that column."
        raise UserError(f"{file}: it has no `split` column, so `split: {source.split}` selects nothing. {fix}")
    else:
        known = ", ".join(f"`{name}`" for name in list(firsts)[:10])
        raise UserError(f"{file}: no row has the split `{source.split}`, only {known}. Set `split` to one of them.")


def _problem(row: Row, source: DataSource, is_editable: bool, needs_answer: bool) -> Problem:
    prompt, answer = _cell(row, source.prompt_key, "prompt-key"), None
    try:
        answer = _cell(row, source.answer_key, "answer-key")
    except UserError:
        if needs_answer or source.answer_key != "answer":
            raise
    answer = _unpadded(answer, row)
    messages = as_messages(_plain(prompt, row.place, is_editable), row.place)
    refuse_given_answer(messages, _spellings(answer), row.place)
    messages = _with_system_prompt(messages, source)
    is_text = isinstance(prompt, str) and messages[-1]["content"] == prompt
    answer, spellings = _plain(answer, row.place, is_editable), _spellings(answer)
    return Problem(row.place, messages, answer, spellings, row.decimal_comma, row.values, source.reward, is_text)


def _example(row: Row, source: DataSource, is_editable: bool) -> Problem:
    """Reads a row of an `sft` job. Its replies are its answer, or else the assistant's turns of its conversation."""
    place, answer = row.place, None
    messages = read_messages(_plain(_cell(row, source.prompt_key, "prompt-key"), place, is_editable), place)
    ends_with_reply = messages[-1]["role"] == "assistant"
    if column_name(source.answer_key) != column_name(source.prompt_key):
        with contextlib.suppress(UserError) if ends_with_reply else contextlib.nullcontext():
            answer = _cell(row, source.answer_key, "answer-key")
    if answer is None:
        messages, turns = split_conversation(messages, place)
    elif ends_with_reply:
        raise UserError(
            f"{place}: `{source.prompt_key}` ends with the assistant's turn, and the row has `{source.answer_key}` "
            f"too, so it is unclear which to learn. Set `data.answer-key: {source.prompt_key}` to learn the "
            "conversation's replies, or drop that turn."
        )
    else:
        answer = _plain(_unpadded(answer, row), place, is_editable)
        turns = checked_turns(messages, answer_turns(answer, place), place)
    return Problem(place, _with_system_prompt(messages, source), turns)


def _unpadded(answer: Any, row: Row) -> Any:
    """Drops the spaces beside a CSV file's separators, and keeps those that indent code."""
    is_padded = row.is_text and answer and "\n" not in answer and not answer.startswith(("  ", "\t"))
    return answer.strip() if is_padded else answer


def _with_system_prompt(messages: Messages, source: DataSource) -> Messages:
    if source.system_prompt is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": source.system_prompt}, *messages]


def _column(row: Row, key: str) -> str | None:
    return key if key in row.values else _named_alike(tuple(row.values), key)


@functools.lru_cache(maxsize=256)
def _named_alike(columns: tuple[str, ...], key: str) -> str | None:
    return next((name for name in columns if column_name(name) == column_name(key)), None)


def _cell(row: Row, key: str, setting: str) -> Any:
    name, (outer, _, inner) = _column(row, key), key.partition(".")
    if name is None and inner and isinstance(nested := row.values.get(_column(row, outer) or ""), dict):
        return _cell(Row(row.place, nested), inner, setting)
    if name is None:
        raise UserError(
            f"{row.place}: there is no `{key}`, only {', '.join(map(repr, row.values)) or 'an empty row'}."
            f"{did_you_mean(key, list(row.values))} {fix_for_column(row.values, setting)}"
        )
    value = row.values[name]
    if value is None or value != value or value == [] or (isinstance(value, str) and not value.strip()):
        raise UserError(f"{row.place}: `{name}` is empty. Fill it in, or remove the row.")
    return value


def _plain(value: Any, place: str, is_editable: bool, depth: int = 0) -> Any:
    """Checks a cell, and gives it Python's own types. A Hub data set's typos are its authors'."""
    if depth > DEEPEST_VALUE:
        raise too_deep(place)
    if isinstance(value, dict):
        return {key: _plain(item, place, is_editable, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, place, is_editable, depth + 1) for item in value]
    if isinstance(value, str):
        _check_text(value, place, is_editable)
    return float(value) if isinstance(value, WrittenFloat) else value


def _check_text(text: str, place: str, is_editable: bool) -> None:
    if len(text) > _LONGEST_TEXT:
        raise UserError(f"{place}: a text has over {_LONGEST_TEXT:,} characters. Shorten it, or remove the row.")
    if text.isprintable():
        return
    if is_editable and (command := swallowed_latex(text)):
        raise UserError(
            f"{place}: `{command}` has become a control character, since `{command[:2]}` is an escape. Double each "
            f"backslash of the row, as in `\\{command}`; in Python, write the text as a raw string."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UserError(f"{place}: {half} is half of a character, as cutting an emoji leaves. Remove it.") from error


def _spellings(answer: Any) -> list[str]:
    """Lists the ways to write an answer.

    An object has no spellings, since only a reward of the user's can judge by it.
    """
    if isinstance(answer, list):
        each = [[] if isinstance(item, list) else _spellings(item) for item in answer]
        return [text for texts in each for text in texts] if all(each) else []
    if isinstance(answer, bool):
        return [str(answer).lower(), str(answer)]
    if isinstance(answer, float):  # pandas turns a column of whole numbers into floats
        written = answer.written if isinstance(answer, WrittenFloat) else repr(answer)
        if "e" in written.lower():
            return [written, f"{Decimal(written).normalize():f}"] if 1e-100 < abs(answer) < 1e100 else [written]
        return [written, str(int(answer))] if answer.is_integer() else [written]
    return [] if answer is None or isinstance(answer, dict | bytes) else [text] if (text := str(answer).strip()) else []
