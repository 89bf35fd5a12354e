"""Held-out prompts are held out and whole, no training prompt is lost unseen, and data is read only once."""

import datetime
import json
import os
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
from tests.support.jobs import rl_settings
from tests.support.models import tiny_chat

from rollcall.spec import UserError
from rollcall_runner.tasks.data import table
from rollcall_runner.tasks.data.dataset import load_problems
from rollcall_runner.tasks.data.sources import DataSource
from rollcall_runner.tasks.prompt_sets import check_held_out, check_problems, load_tables, prompt_sets

pytestmark = pytest.mark.slow
LONG = "x" * 70


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_reward.py").write_text("def letters(completion, answer): ...")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


def rows(*texts, answer="1"):
    return [{"prompt": text, "answer": answer} for text in texts]


def write(name, its_rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in its_rows))
    return {"path": name}


def prepared(training, held_out=None, chat=None, data=(), **changes):
    changes["eval"] = changes.get("eval", {}) | ({"data": write("b.jsonl", held_out)} if held_out else {})
    settings = rl_settings(data=write("a.jsonl", training) | dict(data), **changes)
    tables = load_tables(settings, Path())
    check_problems(tables, settings, Path.cwd())
    check_held_out(tables, settings)
    return prompt_sets(tables, chat or tiny_chat(), settings)


def test_one_long_prompt_in_a_hundred_is_dropped_and_counted():
    sets = prepared(rows(LONG, *["b"] * 99))
    assert (sets.dropped, [prompt.index for prompt in sets.training]) == (1, list(range(1, 100)))


def test_more_are_dropped_only_on_request_and_the_advice_works():
    training = rows(*["b"] * 98, LONG)
    with pytest.raises(UserError, match=r"1 of 99 training .* a.jsonl:99, has 73 tokens. Set `max-prompt-len: 73`"):
        prepared(training)
    assert prepared(training, max_prompt_len=73).dropped == 0
    assert prepared(training, data={"long-prompts": "drop"}).dropped == 1
    with pytest.raises(UserError, match="nothing is left"):
        prepared(training[-1:], data={"long-prompts": "drop"})


def test_no_held_out_prompt_is_ever_dropped():
    sets = rows("a"), rows(*["b"] * 200, LONG)
    with pytest.raises(UserError, match=r"1 of 201 held-out prompts .* b.jsonl:201.*`eval.max-prompt-len: 73`"):
        prepared(*sets, data={"long-prompts": "drop"})
    assert len(prepared(*sets, eval={"max-prompts": 200}).held_out[""]) == 200
    assert len(prepared(*sets, eval={"max-prompt-len": 73}).held_out[""]) == 201


def test_a_held_out_problem_that_is_trained_on_is_refused_dropped_or_counted():
    sets = rows("p", "q", "q"), rows("r", "q\n") + rows("p", answer="2")
    with pytest.raises(UserError, match=r"1 of 3 held-out problems are trained on too; .* b.jsonl:2, is a.jsonl:2"):
        prepared(*sets)
    dropped, allowed = (prepared(*sets, eval={"trained-problems": way}) for way in ("drop", "allow"))
    assert (len(dropped.training), len(dropped.held_out[""]), dropped.trained_problems) == (1, 3, 0)
    assert (len(allowed.training), len(allowed.held_out[""]), allowed.trained_problems) == (3, 3, 1)


def test_any_set_is_checked_against_any_source_whatever_their_columns_and_system_prompts():
    other = write("c.jsonl", [{"q": "p", "a": 1.0}]) | {"prompt-key": "q", "answer-key": "a", "system-prompt": "Go."}
    sets = {"one": {"data": write("d.jsonl", rows("r"))}, "two": {"data": write("e.jsonl", rows("s", "p"))}}
    with pytest.raises(UserError, match=r"e.jsonl:2, is c.jsonl:1. Give `eval.sets.two.data`"):
        prepared(rows("q"), data={"mix": [{"path": "a.jsonl"}, other]}, eval={"sets": sets})


def test_answers_are_read_by_the_reward_that_will_judge_them(tmp_path):
    unreadable = rows("?", answer={"key": 1})
    (tmp_path / "game.py").write_text("class Scores:\n def reward(self): ...\nclass Silent:\n def step(self, r): ...\n")
    prepared(unreadable, rows("b"), eval={"reward": "math"})
    prepared(unreadable, reward="math", environment={"class": "game:Scores"})
    prepared(unreadable, reward="math", data={"mix": [{"path": "a.jsonl", "reward": "my_reward:letters"}]})
    with pytest.raises(UserError, match=r"b.jsonl:1: the answer is no text"):
        prepared(rows("b"), unreadable, eval={"reward": "math"})
    with pytest.raises(UserError, match=r"a.jsonl:1: the answer is no text"):
        prepared(unreadable, reward="math", environment={"class": "game:Silent"})
    with pytest.raises(UserError, match=r"a.jsonl:1: the answer is no text"):
        prepared(unreadable, data={"mix": [{"path": "a.jsonl", "reward": "math"}]})


def test_an_answer_column_is_needed_only_where_something_reads_it(tmp_path):
    unanswered = [{"prompt": "a"}]
    (tmp_path / "game.py").write_text("class Game:\n def __init__(self, messages, answer): self.answer = answer\n")
    assert len(prepared(unanswered).training) == 1
    for changes in ({"rewards": {"length-penalty": 1, "exact": 1}}, {"environment": {"class": "game:Game"}}):
        with pytest.raises(UserError, match=r"a.jsonl:1: there is no `answer`"):
            prepared(unanswered, **changes)
    (tmp_path / "my_reward.py").write_text("def letters(completions, level): ...")  # the rows' last check is stale
    with pytest.raises(UserError, match=r"a.jsonl:1: the reward `my_reward:letters` needs `level`"):
        prepared(unanswered)


@pytest.mark.parametrize("fault", ["raise_exception('no')", "1 + m.content", "m.content.absent.more"])
def test_a_row_that_the_template_refuses_is_named(fault):
    template = "{% for m in messages %}{{ m.content }}{% if m.content == 'odd' %}{{ FAULT }}{% endif %}{% endfor %}"
    with pytest.raises(UserError, match=r"^a.jsonl:71: "):
        prepared(rows(*map(str, range(70)), "odd", "z"), chat=tiny_chat(template.replace("FAULT", fault)))


def test_a_row_that_the_tokenizer_refuses_is_named():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}))  # it has no token for unknown words
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(UserError, match=r"^a.jsonl:3: the tokenizer refuses the prompt"):
        prepared(rows("a", "b a", "a c", "b"), chat=tiny_chat(None, PreTrainedTokenizerFast(tokenizer_object=words)))


def test_a_job_reads_and_tokenises_only_what_it_uses(tmp_path, monkeypatch):
    training, chat, encoded = rows(*map(str, range(200))), tiny_chat(), []
    prepared(training)
    (tmp_path / "snapshot").mkdir()
    shutil.copy("my_reward.py", "snapshot")
    monkeypatch.chdir(tmp_path / "snapshot")
    monkeypatch.setattr(table, "read_problems", None)
    monkeypatch.setattr(chat, "encode", lambda texts: encoded.extend(texts) or [[1]] * len(texts))
    assert prepared(training, chat=chat).training[7].problem.place == "a.jsonl:8"
    assert len(encoded) == 1


def test_nothing_stale_comes_from_the_cache():
    template = "{% for m in messages %}{{ m.content }}{% if m.content == 'b' %}{{ more }}{% endif %}{% endfor %}"
    data = {"long-prompts": "drop"}
    assert prepared(rows("a", "b"), data=data, chat=tiny_chat(template, more="")).dropped == 0
    assert prepared(rows("a", "b"), data=data, chat=tiny_chat(template, more=LONG)).dropped == 1
    assert prepared(rows("a", "c"), data=data, chat=tiny_chat(template, more=LONG)).dropped == 0
    assert prepared(rows("a", "c"), data={"system-prompt": "Go."}).training[0].problem.messages[0]["content"] == "Go."


def test_the_cache_is_private_and_may_be_purged_old_or_unusable(tmp_path, monkeypatch):
    prepared(rows("a"))
    (root,) = (tmp_path / "hf").iterdir()
    assert root.stat().st_mode & 0o777 == 0o700
    for file in root.glob("*/content"):
        file.unlink()
    assert len(prepared(rows("a")).training) == 1
    for folder in (old := list(root.iterdir())):
        os.utime(folder, (0, 0))
    prepared(rows("b"))
    assert not any(folder.exists() for folder in old)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "a.jsonl/below"))
    assert len(prepared(rows("c", "d")).training) == 2


def test_a_table_gives_back_what_was_read_and_finds_repeats(tmp_path):
    import pyarrow
    import pyarrow.parquet

    extra = {"blob": b"\xff", "day": datetime.date(2024, 1, 2), "price": Decimal("1.10"), "nested": {"list": [1, None]}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | extra for row in rows(*"aébaéa")]), "a.parquet")
    source = DataSource.of({"path": "a.parquet"})
    found = table.Table(source, tmp_path)
    assert list(found) == load_problems(source, tmp_path)
    assert found.repeats(2) == (3, [(found[3].place, found[0].place), (found[4].place, found[1].place)])
    shutil.rmtree(tmp_path / "hf")
    assert found[-1].place.endswith("a.parquet, row 6")
