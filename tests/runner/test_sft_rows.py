"""An `sft` job learns exactly the tokens that a rollout would have had the model write."""

import csv
import json

import pytest
from tests.support.models import CHAT_TEMPLATE, tiny_chat, tiny_tokenizer
from tests.support.sft import said, sft_settings, write_rows

from rollcall.spec import UserError
from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks.prompt_sets import check_held_out, load_tables, prompt_sets
from rollcall_runner.tasks.responses import response_to

pytestmark = pytest.mark.slow
ASKED, FOUR = said("user", "Q"), said("assistant", "Four.")
THOUGHT = "<think>\nhm\n</think>\n\nFour."
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
CONVERSATION = [ASKED, FOUR, said("user", "Sure?"), said("assistant", "Yes.")]


def template(reply="{{ m.content }}", opening="", end="<eos>"):
    turn = "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}"
    return (
        "{% for m in messages %}<{{ m.role }}>" + turn + end + "{% endfor %}"
        "{% if add_generation_prompt %}<assistant>" + opening + "{% endif %}"
    )


DROPS_THINKING = template("{{ m.content.split('</think>')[-1] }}", "<think>{{ '\n' }}")
SWITCHED = template(
    "{% if loop.last and '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}",
    "{% if enable_thinking is false %}<think></think>{% endif %}",
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))

    def load(rows, chat=None, data=(), **changes):
        write_rows(tmp_path / "rows.jsonl", rows)
        settings = RlSettings(sft_settings(data={"path": "rows.jsonl", **dict(data)}, **changes))
        tables = load_tables(settings, tmp_path)
        check_held_out(tables, settings)
        return prompt_sets(tables, chat or tiny_chat(), settings)

    return load


def marked(prompt, chat):
    """Gives all of a row's tokens as text, with what is learned in brackets."""
    (ids, replies), text, done = response_to(prompt, chat), chat.decode(prompt.ids), 0
    for start, stop in replies:
        text, done = f"{text}{chat.decode(ids[done:start])}[{chat.decode(ids[start:stop])}]", stop
    assert done == len(ids)
    return text


@pytest.mark.parametrize(
    ("row", "data", "expected"),
    [
        ({"prompt": "Q", "answer": "Four."}, {}, "<user>Q<eos><assistant>[Four.<eos>]"),
        (
            {"prompt": "Q", "answer": [FOUR]},
            {"system-prompt": "S"},
            "<system>S<eos><user>Q<eos><assistant>[Four.<eos>]",
        ),
        ({"prompt": [ASKED, FOUR], "answer": None}, {}, "<user>Q<eos><assistant>[Four.<eos>]"),
        ({"prompt": [ASKED, FOUR], "answer": 4}, {"answer-key": "prompt"}, "<user>Q<eos><assistant>[Four.<eos>]"),
        (
            {"prompt": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "Four."}]},
            {},
            "<user>Q<eos><assistant>[Four.<eos>]",
        ),
        (
            {"messages": CONVERSATION},
            {"prompt-key": "messages"},
            "<user>Q<eos><assistant>[Four.<eos>]<user>Sure?<eos><assistant>[Yes.<eos>]",
        ),
        (
            {"prompt": CONVERSATION[:3], "answer": "Yes."},
            {},
            "<user>Q<eos><assistant>Four.<eos><user>Sure?<eos><assistant>[Yes.<eos>]",
        ),
        (
            {"prompt": [said("assistant", "Hi."), ASKED, FOUR, ASKED, FOUR | {"weight": 0}, ASKED, FOUR, ASKED]},
            {"answer-key": "prompt"},
            "<assistant>Hi.<eos><user>Q<eos><assistant>[Four.<eos>]<user>Q<eos><assistant>Four.<eos>"
            "<user>Q<eos><assistant>[Four.<eos>]",
        ),
        ({"prompt": [ASKED, FOUR | {"reasoning_content": "hm"}]}, {}, f"<user>Q<eos><assistant>[{THOUGHT}<eos>]"),
        (
            {"prompt": [ASKED, said("assistant", None, tool_calls=[CALL])]},
            {},
            f"<user>Q<eos><assistant>[<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call><eos>]",
        ),
    ],
)
def test_the_replies_of_a_row_are_learned_with_the_end_of_their_turn(load, row, data, expected):
    assert marked(load([row], data=data).training[0], tiny_chat()) == expected


@pytest.mark.parametrize(
    ("source", "variables", "answer", "expected"),
    [
        (template(" {{ m.content | trim }}", end="<eos>{{ '\n' }}"), {}, "Four.\n", "[ Four.<eos>]"),
        (template(end="{{ '\n' }}END"), {}, "Four.", "[Four.\nEND<user>]"),
        (DROPS_THINKING, {}, THOUGHT, "<think>\n[hm\n</think>\n\nFour.<eos>]"),
        (DROPS_THINKING, {}, "hm</think>Four.", "<think>\n[hm</think>Four.<eos>]"),
        (DROPS_THINKING, {}, "Four.", "<think>\n[\n</think>\n\nFour.<eos>]"),
        (SWITCHED, {}, THOUGHT, f"[{THOUGHT}<eos>]"),
        (SWITCHED, {}, "Four.", "[<think></think>Four.<eos>]"),
        (SWITCHED, {"enable_thinking": False}, "Four.", "<think></think>[Four.<eos>]"),
        (SWITCHED, {"enable_thinking": False}, "<think>\n\n</think>\n\nFour.", "<think></think>[Four.<eos>]"),
    ],
)
def test_a_reply_goes_on_from_the_prompt_as_the_template_has_opened_it(load, source, variables, answer, expected):
    chat = tiny_chat(source, **variables)
    text = marked(load([{"prompt": "Q", "answer": answer}], chat).training[0], chat)
    assert text.partition("<assistant>")[2] == expected


@pytest.mark.parametrize("answer", [" 4", " 4<eos>"])
def test_without_a_template_the_reply_follows_directly_and_ends_once(load, answer):
    chat = tiny_chat(None)
    assert marked(load([{"prompt": "2+2=", "answer": answer}], chat).training[0], chat) == "2+2=[ 4<eos>]"


def test_a_turn_that_calls_a_tool_ends_with_the_token_for_that(load):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    chat = tiny_chat(template("{{ m.content }}{{ m.tool_calls[0].function if m.tool_calls }}", end=""), tokenizer)
    chat.stop_ids.append(tokenizer.convert_tokens_to_ids("<tool>"))
    row = {"prompt": [ASKED, said("assistant", "", tool_calls=[CALL]), said("tool", "4"), FOUR]}
    expected = f"<user>Q<assistant>[{CALL['function']}<tool>]4<assistant>[Four.<user>]"
    assert marked(load([row], chat).training[0], chat) == expected


@pytest.mark.parametrize(("prompt", "expected"), [("a", ["b", "<eos>"]), ("a ", ["b", "<eos>"])])
def test_a_tokenizer_that_begins_texts_with_a_space_adds_none_to_a_reply(load, prompt, expected):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = ["<eos>", "▁", "a", "b", "\n", "▁b"]
    pieces = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("▁", "b")]))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    chat = tiny_chat(None, PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<eos>"))
    ids, _ = response_to(load([{"prompt": prompt, "answer": "b"}], chat).training[0], chat)
    assert [symbols[each] for each in ids] == expected


def test_a_csv_file_gives_the_same_tokens(load, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["Prompt", "Answer"], ["Q", " Four."], [json.dumps([ASKED, FOUR]), ""]])
    texts = {marked(prompt, tiny_chat()) for prompt in load([], data={"path": "rows.csv"}).training}
    assert texts == {"<user>Q<eos><assistant>[Four.<eos>]"}


@pytest.mark.parametrize(
    ("row", "source", "cause"),
    [
        ({"prompt": "Q"}, CHAT_TEMPLATE, "there is no `answer`"),
        ({"prompt": "Q", "answer": " "}, CHAT_TEMPLATE, "`answer` is empty"),
        ({"prompt": "Q", "answer": 4}, CHAT_TEMPLATE, "the answer, 4, is not text"),
        ({"prompt": "Q", "answer": False}, CHAT_TEMPLATE, "is not text"),
        ({"prompt": "Q", "answer": ["4", "four"]}, CHAT_TEMPLATE, "is not text"),
        ({"prompt": "Q", "answer": {"text": "4"}}, CHAT_TEMPLATE, "is not text"),
        ({"prompt": "Q", "answer": [ASKED, FOUR]}, CHAT_TEMPLATE, "do not begin with a reply"),
        ({"prompt": [ASKED, said("assistant", "")]}, CHAT_TEMPLATE, "a reply to learn is empty"),
        ({"prompt": [ASKED, FOUR], "answer": "4"}, CHAT_TEMPLATE, "Set `data.answer-key: prompt`"),
        ({"prompt": [ASKED, FOUR, FOUR]}, CHAT_TEMPLATE, "two turns in a row"),
        ({"prompt": [FOUR]}, CHAT_TEMPLATE, "no reply to learn follows"),
        ({"prompt": [ASKED, FOUR | {"weight": 0}]}, CHAT_TEMPLATE, "no reply to learn follows"),
        ({"prompt": [ASKED, FOUR | {"weight": 0.5}]}, CHAT_TEMPLATE, "neither 0 nor 1"),
        ({"prompt": "Q", "answer": "4<eos>"}, CHAT_TEMPLATE, "a mark of the chat template"),
        ({"prompt": "Q", "answer": "4<eos>5"}, None, "at which a rollout would stop"),
        ({"prompt": "Q", "answer": "<think>hm"}, CHAT_TEMPLATE, "never closes it"),
        ({"prompt": "Q", "answer": THOUGHT}, template(opening="<think></think>"), "already closed the thinking"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused_with_its_line(load, row, source, cause):
    with pytest.raises(UserError, match=r"rows\.jsonl:2: ") as refusal:
        load([{"prompt": "Q", "answer": "Four."}, row], tiny_chat(source))
    assert cause in str(refusal.value)


def test_long_rows_are_dropped_or_refused_by_the_rule_for_prompts_and_never_cut(load, tmp_path):
    rows = [{"prompt": f"Q{number}", "answer": "1234"} for number in range(99)]
    long_reply, long_prompt = {"prompt": "Q", "answer": "12345"}, {"prompt": "Q" * 20, "answer": "1"}
    limits = {"max_prompt_len": 10, "max_response_len": 5}
    sets = load([*rows, long_reply], **limits)
    assert (len(sets.training), sets.dropped) == (99, 1)
    with pytest.raises(UserError, match=r"jsonl:100, has 6 tokens. Set `max-prompt-len: 23` and `max-response-len: 6`"):
        load([*rows, long_reply, long_prompt], **limits)
    assert load([*rows, long_reply, long_prompt], max_prompt_len=23, max_response_len=6).dropped == 0
    assert load([*rows, long_reply, long_prompt], data={"long-prompts": "drop"}, **limits).dropped == 2
    write_rows(tmp_path / "held-out.jsonl", [long_reply])
    with pytest.raises(UserError, match=r"held-out replies .* Set `max-response-len: 6`"):
        load(rows, eval={"data": {"path": "held-out.jsonl"}}, **limits)
    with pytest.raises(UserError, match="held-out problems are trained on too"):
        load([*rows, long_reply], eval={"data": {"path": "held-out.jsonl"}})
