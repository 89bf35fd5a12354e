"""The model reads what the user wrote, stops at the end of its turn, and its reward sees all that it wrote."""

import json

import pytest
from tests.support.models import tiny_chat, tiny_model, tiny_tokenizer

from rollcall.spec import UserError
from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks.chat.loading import load_chat
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.prompts import tokenize

pytestmark = pytest.mark.slow
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}END{% endfor %}<assistant>"
THINKING = "{{ messages[0].content }}{% if enable_thinking is false %}<think></think>{% else %}<think>\n{% endif %}"


def prompt_of(chat, text="Hi", system=None):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return tokenize([Problem("a.jsonl:1", messages, "")], chat)[0]


def with_tags(*tags):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(tags)})
    return tokenizer


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model")


def test_the_prompt_is_the_templates_text(model):
    chat = load_chat(model)
    prompt = prompt_of(chat, system="Be brief.")
    assert prompt.text == chat.tokenizer.decode(prompt.ids) == "<system>Be brief.<eos><user>Hi<eos><assistant>"


@pytest.mark.parametrize(
    ("template", "text", "message"),
    [
        ("{{ messages[-1].content }}", "Hi", "leaves out the `system` message"),
        ("{{ raise_exception('No system role') }}", "Hi", r"refuses these messages \(No system role\)"),
        ("{{ messages[0].content + 1 }}", "Hi", "refuses these messages"),
        (TURNS, "<user>Hi END <assistant>So", "holds `<(user|assistant)>`.*`chat-template: none`"),
        ("{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}", "[INST] Hi [/INST] ", "a second time"),
    ],
)
def test_a_prompt_that_the_template_would_change_is_refused(template, text, message):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{message}"):
        prompt_of(tiny_chat(template), text, system="Be brief.")


def test_a_prompt_may_speak_of_thinking_and_the_template_may_open_it():
    chats = [tiny_chat(THINKING, with_tags("<think>", "</think>"), enable_thinking=on) for on in (True, False)]
    prompts = [prompt_of(chat, "Use <think>") for chat in chats]
    assert [prompt.text for prompt in prompts] == ["Use <think><think>\n", "Use <think><think></think>"]
    assert [chats[0].opens_thinking(prompt.ids) for prompt in prompts] == [True, False]


def test_a_templates_date_is_the_same_on_any_day():
    assert prompt_of(tiny_chat("{{ strftime_now('%F') }} {{ messages[0].content }}")).text == "2024-07-26 Hi"


def test_a_template_of_the_users_and_its_variables(model, tmp_path):
    (tmp_path / "mine.jinja").write_bytes(THINKING.replace("\n", "\r\n").encode("utf-8-sig"))
    settings = {"chat-template": "mine.jinja", "chat-template-kwargs": {"enable_thinking": False}}
    assert prompt_of(load_chat(model, RlSettings(settings), tmp_path)).text == "Hi<think></think>"


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        (THINKING, {"enable_thinkng": False}, "never reads `enable_thinkng`. Did you mean `enable_thinking`"),
        (THINKING, {"enable_thinking": "no"}, "is text, which a template takes for true"),
        (THINKING, {"tokenize": True}, "`tokenize` is not a variable"),
        ("\n{% if %}", {}, "mine.jinja:2: this is no Jinja template"),
    ],
)
def test_a_template_or_a_variable_that_cannot_work_is_refused(model, tmp_path, template, variables, message):
    (tmp_path / "mine.jinja").write_text(template)
    with pytest.raises(UserError, match=message):
        load_chat(model, RlSettings({"chat-template": "mine.jinja", "chat-template-kwargs": variables}), tmp_path)


def test_plain_text_begins_as_the_tokenizer_has_it_and_is_not_ended(model):
    from tokenizers import Tokenizer, processors

    backend = Tokenizer.from_file(str(model / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<system> $A <eos>", None, [("<system>", 1), ("<eos>", 0)])
    backend.save(str(model / "tokenizer.json"))
    chat = load_chat(model, RlSettings({"chat-template": "none"}), model)
    for text in ("<user>Hi", "<system><user>Hi"):
        assert chat.tokenizer.decode(prompt_of(chat, text).ids) == "<system><user>Hi"


def test_the_tokenizer_is_the_one_that_tokenizer_json_describes(model):
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    edit_json(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    described = Tokenizer.from_file(str(model / "tokenizer.json")).encode("a b\n").ids
    assert AutoTokenizer.from_pretrained(model).encode("a b\n", add_special_tokens=False) != described
    assert prompt_of(load_chat(model, RlSettings({"chat-template": "none"}), model), "a b\n").ids == described


def test_a_token_past_the_embedding_is_refused_where_it_is_used(model):
    with_tags("<new>").save_pretrained(model)
    chat = load_chat(model)
    assert prompt_of(chat).ids
    with pytest.raises(UserError, match=r"a.jsonl:1: the token `<new>` has the id 260, past the 260 rows"):
        prompt_of(chat, "<new>")


def test_every_stop_id_of_the_model_counts_and_so_does_the_templates(model):
    edit_json(model / "config.json", eos_token_id=7)
    edit_json(model / "generation_config.json", eos_token_id=[7, 9])
    assert load_chat(model).stop_ids == [0, 7, 9]
    (model / "mine.jinja").write_text(TURNS.replace("END", "\n<system>"))
    assert load_chat(model, RlSettings({"chat-template": "mine.jinja"}), model).stop_ids == [0, 1, 7, 9]


def test_a_turn_that_ends_in_plain_text_is_cut_there():
    chat = tiny_chat("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:")
    ended, rambling = chat.encode([" 4\nuser:", " 4\nuser: And 5?"])
    assert chat.length_of_turn(rambling) == len(ended)
    assert chat.length_of_turn(ended[:-1]) is None
    assert chat.reply_text(ended, truncated=False) == " 4"
    assert (
        chat.tokenizer.decode(chat.between_replies(ended, [{"role": "user", "content": "Go"}])) == " Go\n\nassistant:"
    )


def test_special_tags_reach_the_reward_and_the_stop_token_does_not():
    chat = tiny_chat(tokenizer=with_tags("<think>", "</think>"))
    (ids,) = chat.encode(["<think>a ,b</think>5 .<eos>"])
    assert chat.reply_text(ids, truncated=False) == "<think>a ,b</think>5 ."
    assert chat.reply_text(ids[:6], truncated=True) == "<think>a ,b</think>"


@pytest.mark.parametrize("truncated", [False, True])
def test_an_id_that_the_head_has_and_the_tokenizer_lacks_has_no_text(truncated):
    """Qwen pads its head past the tokenizer's last id, and sampling can draw those rows."""
    chat = tiny_chat()
    (ids,), spare = chat.encode(["4 2"]), len(chat.tokenizer) + 1
    assert chat.reply_text([spare, *ids[:1], spare, *ids[1:], spare], truncated) == "4 2"
    assert chat.reply_text([spare], truncated) == ""
    go = [{"role": "user", "content": "Go"}]
    assert chat.between_replies([*ids, spare], go) == chat.between_replies(ids, go)
