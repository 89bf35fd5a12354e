"""Prompt tables, from a file to the problems that a job reads. The oracles are `json`, `csv` and a round trip."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import json
import shutil
from pathlib import Path
from random import Random
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from tests.properties.mutations import mutate_bytes, mutate_lines, mutate_tree
from tests.properties.target import Target, write

from rollcall.spec import UserError
from rollcall_runner.tasks.data.dataset import Problem, load_problems
from rollcall_runner.tasks.data.sources import DataSource
from rollcall_runner.tasks.data.table import Table

_CALL = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
_CHAT = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "So"},
]
_PLAIN = [
    {"prompt": 'Is "1, 2" é?', "answer": "2", "split": "train"},
    {"prompt": "a\nb", "answer": "1.10", "split": "train"},
]
_ROWS = [
    _PLAIN,
    [{"prompt": _CHAT, "answer": [1.5, 2], "extra": {"$rollcall": "x", "n": 1e30}}],
    [{"prompt": [{"from": "human", "value": [{"type": "text", "text": "Hi"}]}], "answer": {"a": True}}],
    [{"prompt": repr(_CHAT[:1]), "answer": 4.0}],
]
_WORDS = [
    word.encode() for word in (*'",;|\t\n{}[]: ', "prompt", "answer", "null", "\\u00", "1e400", "```", "Total", '""')
]
_ARROW = ("rows.parquet", "rows.arrow")


class Tables(Target):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        names = ("rows.jsonl", "rows.json", "rows.csv", "rows.tsv", "rows.jsonl.gz", *_ARROW)
        self.seeds = [(name, content) for name in names for rows in _ROWS if (content := _written(name, rows))]
        by_column = {key: {"0": value} for key, value in _PLAIN[0].items()}
        split = {"columns": [*_PLAIN[0]], "data": [[*_PLAIN[0].values()]]}
        self.seeds += [("rows.json", json.dumps(each).encode()) for each in (by_column, split, {"rows": _PLAIN})]

    def mutate(self, name: str, content: bytes, random: Random) -> bytes:
        choice = random.random()
        with contextlib.suppress(Exception):  # the input is no longer of its format, or the mutation does not fit it
            if choice < 0.6 and (changed := _written(name, mutate_tree(_read(name, content), random))):
                return changed
        return mutate_lines(content, random) if choice > 0.9 else mutate_bytes(content, random, _WORDS)

    def check(self, name: str, content: bytes) -> None:
        write(self.folder / name, content)
        source = DataSource(name, "train", "prompt", "answer")
        try:
            table = Table(source, self.folder)
        except UserError as error:
            assert name in str(error), "the message does not name the file"
            return
        finally:
            shutil.rmtree(self.folder / ".cache", ignore_errors=True)
        problems = load_problems(source, self.folder)
        assert [*map(_text, table)] == [*map(_text, problems)], "the prepared table differs from its file"
        assert table.repeats().rows < len(table)
        if expected := _plain_prompts(name, content):
            assert [problem.messages[0]["content"].strip() for problem in problems] == expected


def _text(problem: Problem) -> str:
    return json.dumps(vars(problem), default=str)


def _plain_prompts(name: str, content: bytes) -> list[str] | None:
    """Returns the prompts as the standard library reads them, where the file is an ordinary table of texts."""
    try:
        rows = _read(name, content)
        prompts = [row["prompt"].strip() for row in rows]
        is_ordinary = all(row.keys() == _PLAIN[0].keys() and row["split"] == "train" for row in rows)
    except Exception:  # whatever it refuses has no oracle
        return None
    return prompts if is_ordinary and not any(text.startswith("[") or "\ufeff" in text for text in prompts) else None


def _read(name: str, content: bytes) -> Any:
    if name in _ARROW:
        buffer = pyarrow.BufferReader(content)
        table = pyarrow.parquet.read_table(buffer) if name == _ARROW[0] else pyarrow.ipc.open_file(buffer).read_all()
        table.validate(full=True)
        return table.to_pylist()
    text = io.StringIO((gzip.decompress(content) if name.endswith(".gz") else content).decode(), newline=None)
    if name.endswith("sv"):
        return [*csv.DictReader(text, delimiter="," if name.endswith("csv") else "\t", strict=True)]
    return json.load(text) if name.endswith("json") else [json.loads(line) for line in text if line.strip()]


def _written(name: str, rows: Any) -> bytes | None:
    if name in _ARROW:
        table, sink = pyarrow.Table.from_pylist(rows), io.BytesIO()
        opened = pyarrow.parquet.ParquetWriter if name == _ARROW[0] else pyarrow.ipc.new_file
        with opened(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue()
    if name.endswith("sv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, [*rows[0]], delimiter="," if name.endswith("csv") else "\t")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    lines = json.dumps(rows, indent=1) if name.endswith("json") else "".join(json.dumps(row) + "\n" for row in rows)
    return gzip.compress(lines.encode(), mtime=0) if name.endswith(".gz") else lines.encode()
