"""Data files that once ended in a traceback, a hang or a misreading."""

import io
import json

import pyarrow
import pyarrow.ipc
import pytest

from rollcall.spec import UserError
from rollcall_runner.tasks.data.sources import DataSource
from rollcall_runner.tasks.data.table import Table

pytestmark = pytest.mark.slow
ROW = '{"prompt": "a", "answer": "1"}'


@pytest.fixture
def read(tmp_path, monkeypatch):
    def problems(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [*Table(DataSource(name, "train", "prompt", "answer"), tmp_path)]

    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    return problems


def arrow(**columns):
    table, sink = pyarrow.table({"prompt": ["abcdefg"], "answer": ["1"]} | columns), io.BytesIO()
    with pyarrow.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


REFUSED = {
    "no table": ("rows.json", '{"columns": [], "data": 5}', "there is no `prompt`"),
    "a fence": ("rows.jsonl", f"```json\n{ROW}\n```", ":1: .*Remove both Markdown fences"),
    "a comment": ("rows.jsonl", f"{ROW}\n// more", ":2: .*Remove the comment"),
    "a last comma": ("rows.json", f"[{ROW},\n]", ":2: .*Remove the comma"),
    "a NUL": ("rows.csv", "prompt,answer\na\0,1", ":2: .*holds a NUL"),
    "a tuple as a key": ("rows.csv", "prompt,answer\n\"[{'role': 'user', 'content': 'a', (1,): 2}]\",1", "is no JSON"),
    "open quotes": ("rows.tsv", "prompt\tanswer\n[{'role':'user' 'content':" + "'\\" * 100_000 + "}]\t1", "is no JSON"),
    "damaged text": ("rows.arrow", arrow().replace(b"abcdefg", b"abc\xa0efg"), "not a whole Arrow file"),
    "a far date": ("rows.arrow", arrow(at=pyarrow.array([2**30], pyarrow.date32())), "row 1: `at` has a date32"),
    "a zone": ("rows.arrow", arrow(at=pyarrow.array([1], pyarrow.timestamp("s", "No/Where"))), "row 1: `at` has a"),
    "a damaged name": ("rows.arrow", arrow().replace(b"answer", b"an\xa0wer"), "not a whole Arrow file"),
    "a damaged offset": ("rows.arrow", arrow().replace(b"\7\0\0\0abc", b"\7\0\0\x7fabc"), "not a whole Arrow file"),
}


@pytest.mark.parametrize(("name", "content", "words"), REFUSED.values(), ids=REFUSED)
def test_the_file_and_the_cause_are_named(read, name, content, words):
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        read(name, content)


def test_any_key_is_kept(read):
    row = {"prompt": "a", "answer": "b", "extra": {"$rollcall": "x"}}
    assert read("rows.jsonl", json.dumps(row))[0].row == row
    (problem,) = read("rows.csv", "prompt,answer\n\"[{'role': 'user', 'content': 'a', 1: 2}]\",1")
    assert problem.messages == [{"role": "user", "content": "a", "1": 2}]


def test_no_row_is_passed_over_for_how_its_split_was_typed(read):
    splits = ("train", "Train.", "ｔｒａｉｎ", "test", "train2")
    problems = read("rows.csv", "prompt,answer,split\n" + "".join(f"a,{n},{each}\n" for n, each in enumerate(splits)))
    assert [problem.answer for problem in problems] == ["0", "1", "2"]
