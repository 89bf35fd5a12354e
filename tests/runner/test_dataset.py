"""Prompt files as people save them give the same problems, or a message with the place and the cause."""

import json

import pytest

from rollcall.spec import UserError
from rollcall_runner.rl.dataset import DataSource, load_problems

EXPECTED = [("Café, 2 + 2?", "4"), ('Say "hi";\nthen stop', "hi")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in EXPECTED]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Café, 2 + 2?",4\n"Say ""hi"";\nthen stop",hi\n'


def source(path, **changes):
    defaults = {"split": "train", "prompt_key": "prompt", "answer_key": "answer"}
    return DataSource(path, **defaults | changes)


def load(folder, name, content, **changes):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_problems(source(name, **changes), folder)


def pairs(problems):
    return [(problem.messages[-1]["content"], problem.answer) for problem in problems]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.replace('"prompt"', '"Prompt "').rstrip()),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "My sums\n\n" + CSV.replace("prompt,answer", "PROMPT, Answer") + ",\n\n"),
        ("a.csv", 'prompt;answer\nCafé, 2 + 2?;4\n"Say ""hi"";\nthen stop";hi\n'),
        ("a.tsv", 'prompt\tanswer\nCafé, 2 + 2?\t4\n"Say ""hi"";\nthen stop"\thi\n'.encode("utf-16")),
    ],
)
def test_each_spelling_gives_the_same_problems(tmp_path, name, content):
    assert pairs(load(tmp_path, name, content)) == EXPECTED


def test_parquet(tmp_path):
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert pairs(load_problems(source("a.parquet"), tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + "{'prompt': 1}\n", r"a.jsonl:3: this is not JSON"),
        ("a.jsonl", '{"prompt": "a", "answer": "b"\n' + JSONL, r"a.jsonl:1: this is not JSON"),
        ("a.jsonl", "\n" + JSONL + '"text"\n', r"a.jsonl:4: a row must be an object"),
        ("a.jsonl", JSONL.replace("prompt", "prompts"), r"a.jsonl:1: there is no `prompt`.*Did you mean `prompts`"),
        ("a.jsonl", JSONL + '{"prompt": " ", "answer": 1}', r"a.jsonl:3: `prompt` is empty"),
        ("a.jsonl", '{"prompt": "a", "answer": NaN}', r"a.jsonl:1: `answer` is empty"),
        ("a.jsonl", '{"prompt": 7, "answer": 1}', r"a.jsonl:1: a prompt is text"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "4"}], "answer": 4}', r":1: .* assistant's reply"),
        ("a.jsonl", "\n\n", r"a.jsonl: there is no prompt in it"),
        ("a.csv", CSV.encode("cp1252"), r"a.csv:2: this is not UTF-8"),
        ("a.csv", CSV + "One, two,3\n", r"a.csv:5: 3 cells under 2 columns"),
        ("a.csv", CSV + '"open,3\nmore,4\n', r"a.csv:5: broken quoting"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", r"a.csv:1: two columns are named `answer`"),
        ("a.csv", "question;answer\na;1\n", r"a.csv:2: there is no `prompt`, only 'question', 'answer'.*prompt-key"),
        ("a.parquet", JSONL, r"a.parquet: this is not a whole Parquet file"),
        ("a.xlsx", b"PK", r"a.xlsx is not a file that Rollcall reads"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, name, content)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "train.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match=r"trian.jsonl does not exist. Did you mean `train.jsonl`"):
        load_problems(source("trian.jsonl"), tmp_path)


def test_messages_are_kept_and_the_system_prompt_fills_a_gap(tmp_path):
    chat = [{"role": "system", "content": "Own."}, {"role": "user", "content": "Hi"}]
    rows = [{"prompt": chat, "answer": 0}, {"prompt": json.dumps(chat), "answer": 0}, {"prompt": "[1]", "answer": 0}]
    problems = load(tmp_path, "a.json", json.dumps(rows), system_prompt="Ours.")
    filled = [{"role": "system", "content": "Ours."}, {"role": "user", "content": "[1]"}]
    assert [problem.messages for problem in problems] == [chat, chat, filled]
