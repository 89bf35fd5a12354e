"""A history reaches the model whole from any file, a prompt may start the reply, and `stop` strings end one."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from tests.support.models import CHAT_TEMPLATE, tiny_tokenizer

from rollcall.spec import UserError
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.template import ChatTemplate
from rollcall_runner.tasks.data.dataset import load_problems
from rollcall_runner.tasks.data.messages import as_messages, as_tool_call, refuse_given_answer
from rollcall_runner.tasks.data.sources import DataSource

pytestmark = pytest.mark.slow
USER = {"role": "user", "content": "Q"}
ARGUMENTS = [{"item": "bolt"}, {"shelf": 3, "where": {"row": "array(b)"}}]


def history(arguments, content=None):
    call = {"id": "c1"} | as_tool_call("stock", arguments)
    result = {"role": "tool", "tool_call_id": "c1", "content": "31"}
    return [USER, {"role": "assistant", "content": content, "tool_calls": [call]}, result]


def chat_with(template=CHAT_TEMPLATE, stop=(), special=()):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    return Chat(tokenizer, template and ChatTemplate(tokenizer, template, {}), len(tokenizer), [0], stop)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "json.csv", "python.csv"])
def test_a_history_with_calls_is_the_same_from_any_file(tmp_path, name, as_text):
    rows = [{"prompt": history(json.dumps(each) if as_text else each), "answer": "31"} for each in ARGUMENTS]
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
    elif name.endswith("csv"):
        spell = json.dumps if name == "json.csv" else repr
        with (tmp_path / name).open("w") as file:
            csv.writer(file).writerows([("prompt", "answer"), *((spell(row["prompt"]), 31) for row in rows)])
    else:
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    problems = load_problems(DataSource.of({"path": name}), tmp_path)
    assert [each.messages for each in problems] == [history(each, "") for each in ARGUMENTS]


def test_pandas_writes_the_calls_of_a_parquet_file_as_arrays():
    table = pyarrow.Table.from_pylist([{"prompt": history(each)} for each in ARGUMENTS]).to_pandas()
    assert "dtype=object" in (cell := str(table["prompt"][1]))
    assert as_messages(cell, "a.csv:3") == history(ARGUMENTS[1], "")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (history("{item"), "arguments of the call to `stock` are no object"),
        (history({})[:2], "ends with a tool call"),
        ([USER, {"role": "assistant", "tool_calls": [{"id": "c1"}]}, USER], "names no function"),
        ([USER, {"role": "assistant", "content": None}, USER], "a prompt is text"),
    ],
)
def test_a_broken_history_is_refused_with_its_place(prompt, message):
    with pytest.raises(UserError, match=f"a.jsonl:7: .*{message}"):
        as_messages(prompt, "a.jsonl:7")


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
def test_calls_become_text_for_a_template_without_a_place_for_them(template):
    text = chat_with(template).prompt_text(history(ARGUMENTS[0], ""))
    assert '<tool_call>\n{"name": "stock", "arguments": {"item": "bolt"}}\n</tool_call>' in text


@pytest.mark.parametrize(
    ("opener", "start", "ending", "thinks"),
    [
        ("", "So ", "So ", False),
        ("", "<think>" + "Hm. " * 9, "<think>" + "Hm. " * 9, True),
        ("<think>\n", "Hm. " * 9, "<think>\n" + "Hm. " * 9, True),
        ("<think>\n", "<think>Hm.</think>So", "<think>Hm.</think>So", False),
    ],
)
def test_a_prompt_may_end_with_the_start_of_the_reply(opener, start, ending, thinks):
    chat = chat_with(CHAT_TEMPLATE.replace("<assistant>", "<assistant>{{ " + repr(opener) + " }}"))
    text = chat.prompt_text(as_messages([USER, {"role": "assistant", "content": start}], ""))
    assert text == f"<user>Q<eos><assistant>{ending}"
    assert chat.opens_thinking(chat.encode([text])[0], start) == thinks


@pytest.mark.parametrize("whole", ["5", "2 + 3 = 5\n#### 5", r"So \boxed{5} it is.", "The answer is 5."])
def test_a_whole_reply_does_not_pass_for_the_start_of_one(whole):
    refuse_given_answer([USER, {"role": "assistant", "content": "Take 5 and 5"}], ["5"], "a.jsonl:1")
    with pytest.raises(UserError, match=r"a\.jsonl:1: .* gives the answer"):
        refuse_given_answer([USER, {"role": "assistant", "content": whole}], ["5"], "a.jsonl:1")


@pytest.mark.parametrize("special", [(), ("</a>",)])
def test_a_reply_ends_with_its_first_stop_string(special):
    chat = chat_with(stop=["END", "</a>"], special=special)
    ended, rambling, plain = chat.encode(["é 5</a>", "é 5</a> 6 END", "5<eos>"])
    assert chat.length_of_turn(rambling) == chat.length_of_turn(ended) == len(ended)
    assert chat.reply_text(ended, truncated=False) == "é 5</a>"
    assert (chat.length_of_turn(plain), chat.reply_text(plain, truncated=False)) == (None, "5")
    assert chat.tokenizer.decode(chat.between_replies(ended, [USER])) == "<eos><user>Q<eos><assistant>"
