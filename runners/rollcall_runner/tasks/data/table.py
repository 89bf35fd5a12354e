"""Checks a data source's problems once and keeps them on disk, so that any one can be read without the others."""

from __future__ import annotations

import base64
import datetime
import enum
import hashlib
import json
import os
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, SupportsIndex

import numpy as np

from rollcall.spec import UserError
from rollcall.spec.fingerprints import file_hash
from rollcall_runner.tasks.data.cache import cached_file
from rollcall_runner.tasks.data.dataset import Problem, hub_table, read_problems
from rollcall_runner.tasks.data.progress import with_bar
from rollcall_runner.tasks.data.rows import too_deep
from rollcall_runner.tasks.data.sources import DataSource, local_files

_WORD = 8  # bytes
_TAG = "$rollcall-5be1c07d"  # marks a value of a type that Arrow has and JSON lacks; the digits keep it from any column
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "bytes": base64.b64decode,
    "Decimal": Decimal,
    "timedelta": lambda seconds: datetime.timedelta(seconds=seconds),
    **{kind.__name__: kind.fromisoformat for kind in (datetime.datetime, datetime.date, datetime.time)},
}


class _Index(enum.IntEnum):
    END = 0  # of the row in the file
    PROBLEM = 1
    PROMPT = 2


class Repeats(NamedTuple):
    rows: int  # those that repeat an earlier one
    places: list[tuple[str, str]]  # of the first few, each with that of its first copy


class Table(Sequence[Problem]):
    """Reads a source's problems from a cached file: the packed rows, then the `_Index` of each, then their number."""

    def __init__(self, source: DataSource, project: Path, needs_answer: bool = True) -> None:
        """Reads the source, unless the same content has been read in the same way before, under any path."""
        self.source, files = source, local_files(source, project)
        self.is_local, self._root = bool(files), str(files.root) if files else source.path
        if files:
            content: object = [[file.name, str(file).removeprefix(self._root), _hash(file)] for file in files.paths]
        else:
            content = [source.path, source.revision or hub_table(source)._fingerprint]
        reading = [source.split, source.subset, source.prompt_key, source.answer_key, source.system_prompt]
        self._key = [content, reading, needs_answer, source.has_replies]
        path = cached_file(self._key, lambda file: self._write(file, read_problems(source, project, needs_answer)))
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - _WORD
        (self._count,) = array("q", os.pread(self._file, _WORD, end))
        self._index_start = end - len(_Index) * _WORD * self._count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: SupportsIndex) -> Problem:  # type: ignore[override]
        row = range(len(self))[row]
        *earlier, end = self._numbers(_Index.END, max(0, row - 1), row + 1).tolist()
        line = zlib.decompress(os.pread(self._file, end - sum(earlier), sum(earlier))).decode()
        fields = json.loads(line, object_hook=_decoded) if _TAG in line else json.loads(line)
        return Problem(**fields | {"place": self._root + fields["place"], "reward": self.source.reward})

    def first(self, count: int | None) -> list[Problem]:
        return [self[row] for row in range(len(self))[:count]]

    def problem_keys(self) -> np.ndarray:
        """Returns a hash for each row, which the copies of a problem share in any file."""
        return self._numbers(_Index.PROBLEM, 0, len(self))

    def prompt_keys(self) -> np.ndarray:
        """Returns a hash for each row, which rows with the very same messages share."""
        return self._numbers(_Index.PROMPT, 0, len(self))

    def repeats(self, named: int = 3) -> Repeats:
        """Counts the rows whose messages and answer an earlier row has, and names the first few."""
        keys = self.problem_keys()
        rows = np.delete(np.arange(len(self)), np.unique(keys, return_index=True)[1])
        return Repeats(len(rows), [(self[row].place, self[(keys == keys[row]).argmax()].place) for row in rows[:named]])

    def remembered(self, key: object, work: Callable[[], array[int] | None]) -> np.ndarray:
        """Does `work` once for these rows and `key`. It checks them, and may return a C int for each."""
        return np.fromfile(cached_file([self._key, key], lambda file: file.write(work() or b"")), np.intc)

    def _numbers(self, column: _Index, start: int, stop: int) -> np.ndarray:
        offset = self._index_start + _WORD * (column * len(self) + start)
        return np.frombuffer(os.pread(self._file, _WORD * (stop - start), offset), np.int64)

    def _write(self, file: BinaryIO, problems: Iterator[Problem]) -> None:
        index, end = [array("q") for _ in _Index], 0
        for problem in with_bar(problems, f"Reading {self.source.path}"):
            try:
                line = _encode(vars(problem) | {"place": problem.place.removeprefix(self._root)})
            except RecursionError as error:
                raise too_deep(problem.place) from error
            end += file.write(zlib.compress(line.encode(), 1))  # a prompt is there twice, as messages and in its row
            index[_Index.END].append(end)
            index[_Index.PROBLEM].append(_problem_key(problem, self.source.system_prompt))
            index[_Index.PROMPT].append(_digest(_encode(problem.messages)))
        file.writelines([*index, array("q", [len(index[_Index.END])])])


def _hash(file: Path) -> str:
    try:
        return file_hash(file)
    except OSError as error:
        raise UserError(f"{file}: cannot be read ({error.strerror}).") from error


def _problem_key(problem: Problem, system_prompt: str | None) -> int:
    """Hashes a problem, so that its copies can be found. 4, 4.0 and "4" are one answer.

    Spaces at the ends do not count, nor does the source's own system prompt.
    """
    own = (each for each in problem.messages if each != {"role": "system", "content": system_prompt})
    turns = [message | {"content": (message.get("content") or "").strip()} for message in own]
    return _digest(_sorted_json([turns, problem.spellings[-1:] or problem.answer]))


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big", signed=True)


def _tagged(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_TAG: ["bytes", base64.b64encode(value).decode()]}
    if isinstance(value, datetime.timedelta):
        return {_TAG: ["timedelta", value.total_seconds()]}
    kinds = (Decimal, datetime.datetime, datetime.date, datetime.time)
    return next(({_TAG: [kind.__name__, str(value)]} for kind in kinds if isinstance(value, kind)), str(value))


def _decoded(found: dict[str, Any]) -> Any:
    if _TAG not in found:
        return found
    kind, value = found[_TAG]
    return _DECODERS[kind](value)


_encode = json.JSONEncoder(default=_tagged, check_circular=False, separators=(",", ":")).encode
_sorted_json = json.JSONEncoder(default=str, check_circular=False, sort_keys=True).encode
