"""Prompt files as people save them give the same problems, or a message with the place and the cause."""

import json

import pytest

from rollcall.spec import UserError
from rollcall_runner.tasks.data.dataset import load_problems
from rollcall_runner.tasks.data.sources import DataSource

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
        ("a.jsonl", JSONL.replace("\n", "\n\ufeff")),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]})),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("a.json", json.dumps(dict(enumerate(ROWS)))),
        ("a.json", json.dumps({"columns": ["prompt", "answer"], "index": [0, 1], "data": EXPECTED})),
        ("a.csv", CSV),
        ("a.csv", CSV.replace(",4\n", ",4,\n").replace(",hi\n", ",hi,\n")),
        ("a.csv", "Prompt\n" + CSV),
        ("a.csv", 'prompt,answer\n"Café, 2 + 2?",4\n\ufeff"Answer",prompt\nhi,"Say ""hi"";\nthen stop"\n'),
        ("a.csv", 'answer, prompt\n4, "Café, 2 + 2?"\nhi, "Say ""hi"";\nthen stop"\n'),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "My sums\n\n" + CSV.replace("prompt,answer", "PROMPT, Answer") + ",\n\n"),
        ("a.csv", 'prompt;answer\nCafé, 2 + 2?;4\n"Say ""hi"";\nthen stop";hi\n'),
        ("a.tsv", 'prompt\tanswer\nCafé, 2 + 2?\t4\n"Say ""hi"";\nthen stop"\thi\n'.encode("utf-16")),
    ],
)
def test_each_spelling_gives_the_same_problems(tmp_path, name, content):
    assert pairs(load(tmp_path, name, content)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "prompt"),
    [
        ("a.tsv", 'prompt\tanswer\n"Hamlet" is by whom?\tx\n', '"Hamlet" is by whom?'),
        ("a.tsv", 'prompt\tanswer\n"def f():\n\treturn 1"\tx\n', "def f():\n\treturn 1"),
        ("a.csv", 'prompt,answer\n"    x = 1\n    y = 2",x\n', "    x = 1\n    y = 2"),
        ("a.csv", "id,prompt,answer\n1,    x = ,x\n", "    x = "),
        ("a.jsonl", json.dumps({"prompt": '[{"value": 1}] Sum it.', "answer": "x"}), '[{"value": 1}] Sum it.'),
        (
            "a.jsonl",
            json.dumps({"prompt": "x = 1\nu = 2\n\ttop()\\frac", "answer": "x"}),
            "x = 1\nu = 2\n\ttop()\\frac",
        ),
    ],
)
def test_a_prompt_keeps_its_quotes_and_spaces(tmp_path, name, content, prompt):
    assert pairs(load(tmp_path, name, content)) == [(prompt, "x")]


@pytest.mark.parametrize(
    ("splits", "asked", "outcome"),
    [
        (["train", "Test", "train"], "train", [0, 2]),
        (["train", "Test", "train"], "test", [1]),
        (["dev", "dev"], "test", [0, 1]),
        ([None, None], "test", [0, 1]),
        (["train", "dev"], "test", "no row has the split `test`, only `train`, `dev`"),
        ([None, None], "train[:1]", "it has no `split` column"),
        (["train", None], "train", "a.jsonl:2: the row has no `split`"),
    ],
)
def test_split_selects_a_files_rows(tmp_path, splits, asked, outcome):
    rows = [{"prompt": "?", "answer": n} | ({"split": split} if split else {}) for n, split in enumerate(splits)]
    text = "\n".join(map(json.dumps, rows))
    if isinstance(outcome, list):
        assert [problem.answer for problem in load(tmp_path, "a.jsonl", text, split=asked)] == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            load(tmp_path, "a.jsonl", text, split=asked)


def test_a_float32_is_the_number_that_was_written(tmp_path):
    import pyarrow
    import pyarrow.parquet

    nested = pyarrow.array([{"all": [0.1]}], pyarrow.struct({"all": pyarrow.list_(pyarrow.float32())}))
    table = pyarrow.table({"prompt": ["?"], "answer": pyarrow.array([1234.56], pyarrow.float32()), "more": nested})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    answers = [load_problems(source("a.parquet", answer_key=key), tmp_path)[0].answer for key in ("answer", "more.all")]
    assert answers == [1234.56, [0.1]]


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
        ("a.jsonl", r'{"prompt": "\frac{1}{2}?", "answer": 1}', r":1: `\\frac` has become a control character"),
        ("a.jsonl", r'{"prompt": "?", "answer": "2 \times 3"}', r":1: `\\times` has become"),
        ("a.jsonl", r'{"prompt": "\sqrt{2}", "answer": 1}', r":1: this is not JSON .* Double each backslash"),
        ("a.jsonl", r'{"prompt": "\ud83d?", "answer": 1}', r":1: .* is half of a character"),
        ("a.jsonl", '{"prompt": "a", "answer": 1, "answer": 2}', r":1: an object has two values for `answer`"),
        pytest.param("a.jsonl", '{"prompt": "a", "answer": ' + "7" * 5000 + "}", ":1: .*1,000 digits", id="digits"),
        pytest.param("a.jsonl", '{"prompt": "a", "answer": ' + "[" * 70 + "]" * 70 + "}", ":1: .*64 deep", id="deep"),
        pytest.param("a.jsonl", '{"prompt": ' + "[" * 10**6, ":1: .*64 deep", id="deeper"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several tables, 'train', 'test'"),
        ("a.tsv", 'prompt\tanswer\n"Who said it?\tx\nHow long is a 12"\ty\n', r"a.tsv:2: a double quote opens"),
        ("a.csv", "prompt,answer,,\nCost?,1,200,\n", r"a.csv:2: 4 cells under 2 columns"),
        ("a.csv", "prompt,answer,note\na,1,\nOne, two,3,\nb,2,\n", r"a.csv:3: 4 cells under 3 columns"),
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


CHAT = [{"role": "system", "content": "It's own."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "prompt",
    [
        repr(CHAT),  # as pandas writes a list into a CSV cell
        repr(CHAT).replace("}, {", "}\n {"),  # and one that it has read from Parquet
        [message | {"tool_calls": None} for message in CHAT],
        [{"role": " System", "content": "It's own."}, {"role": "ＵＳＥＲ", "content": "Hi"}],
        [{"from": "system", "value": "It's own."}, {"from": "human", "value": "Hi"}],
        [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
    ],
)
def test_each_spelling_of_a_chat_gives_the_same_messages(tmp_path, prompt):
    assert load(tmp_path, "a.jsonl", json.dumps({"prompt": prompt, "answer": 0}))[0].messages == CHAT


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (repr(CHAT).replace("}, {", "} ... {"), "looks like a list of messages"),
        ([{"role": "usr", "content": "Hi"}], "the role `usr`"),
        ([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}], "messages of text"),
        ("[{'role': 'assistant', 'content': '4'}]", "only the assistant's reply"),
    ],
)
def test_a_chat_that_a_template_would_misread_is_refused(tmp_path, prompt, message):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{message}"):
        load(tmp_path, "a.jsonl", json.dumps({"prompt": prompt, "answer": 0}))


def test_a_key_reaches_into_a_column(tmp_path):
    row = json.dumps({"prompt": "?", "reward_model": {"ground_truth": "4"}})
    assert pairs(load(tmp_path, "a.jsonl", row, answer_key="reward_model.ground_truth")) == [("?", "4")]


def test_a_path_without_its_suffix_is_not_taken_for_a_hub_name(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").write_text(CSV)
    with pytest.raises(UserError, match=r"Did you mean `train.csv`"):
        load_problems(source("data/train"), tmp_path)


@pytest.mark.slow
def test_a_data_set_in_the_hubs_layout(tmp_path, monkeypatch):
    """`datasets` reads a folder of the working directory as it does a repository."""
    import datasets

    (tmp_path / "org/sums").mkdir(parents=True)
    (tmp_path / "org/sums/test.jsonl").write_text(JSONL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert pairs(load_problems(source("org/sums", split="test"), tmp_path / "project")) == EXPECTED
    with pytest.raises(UserError, match=r"org/sums could not be loaded .*Unknown split"):
        load_problems(source("org/sums"), tmp_path / "project")


def test_a_subset_selects_rows_only_where_the_file_has_that_column(tmp_path):
    assert pairs(load(tmp_path, "a.csv", CSV, subset="main")) == EXPECTED
    mixed = "prompt,answer,Subset\na,1,algebra\nb,2,geometry\n"
    assert pairs(load(tmp_path, "a.csv", mixed, subset="geometry")) == [("b", "2")]
    with pytest.raises(UserError, match="no prompt in its subset `calculus`"):
        load(tmp_path, "a.csv", mixed, subset="calculus")


def test_a_fence_is_no_row_and_a_sum_is_refused(tmp_path):
    assert pairs(load(tmp_path, "a.csv", f"```csv\n{CSV}```\n")) == EXPECTED
    with pytest.raises(UserError, match=r"a.csv:5: the last row, `Total`"):
        load(tmp_path, "a.csv", f"{CSV}Total,4\n")
    assert len(load(tmp_path, "a.csv", f"{CSV}Total,4\n1 + 1?,2\n")) == 4
