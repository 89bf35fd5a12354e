"""Tools are described to the model, its calls are read in its own format, and they run side by side."""

import asyncio
import dataclasses
import json
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.support.jobs import rl_settings
from tests.support.models import CHAT_TEMPLATE, tiny_tokenizer
from tests.support.rewards import scorer_of

from rollcall.fit.user_modules import check_environment
from rollcall.spec import UserError
from rollcall.spec.settings import RlEnvironment, RlToolCalls
from rollcall_runner.rl.conversation import tool_metrics
from rollcall_runner.rl.episodes import Episodes, Task
from rollcall_runner.rollout.engine import Completion, Sampling
from rollcall_runner.rollout.vllm.dialect import VllmDialect
from rollcall_runner.tasks.chat.calls import Call
from rollcall_runner.tasks.chat.loading import load_chat
from rollcall_runner.tasks.chat.tool_schemas import schemas_from_source
from rollcall_runner.tasks.data.dataset import Problem
from rollcall_runner.tasks.environments import load_environment
from rollcall_runner.tasks.prompts import Prompt
from rollcall_runner.tasks.rewards.attempt import Peers
from rollcall_runner.tasks.tools import Tools, load_tools

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TOKENIZER = tiny_tokenizer()
ADD = '''
from typing import Literal
def add(a: int, b: list[int] | None = [], *, mode: Literal["x", "y"] = "x") -> int:
    """Adds.

    Args:
        a: One.
        b: Others.
        mode: How.
    """
    return a + sum(b)
TOOLS = [add]
'''
HERMES = "<tool_call>{{ f | tojson }}</tool_call>"


def template_that_writes(call, opener=""):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<eos>"
    return "{{ tools | tojson }}" + CHAT_TEMPLATE.replace("<eos>", calls).replace("<assistant>", f"<assistant>{opener}")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "own.py").write_text(ADD)
    yield tmp_path
    sys.modules.pop("own", None)


def chat_for(project, template=None, **changes):
    (project / "own.jinja").write_text(template or template_that_writes(HERMES))
    return load_chat(project, rl_settings(**{"tools": "own:TOOLS", "chat_template": "own.jinja"} | changes), project)


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(chat, replies, functions=(), limits=None, prefill=None, max_len=2000, **changes):
    """Returns the sample in which the model writes `replies`, and the requests for them."""
    script, requests = iter(replies), []

    async def generate(request):
        requests.append(request)
        ids = TOKENIZER.encode(next(script) + "<eos>")
        return Completion(ids, [-1.0] * len(ids), False)

    tools = Tools({each.__name__: each for each in functions}, [], ROOT, RlToolCalls(limits or {}))
    sampling, scorer = Sampling(1, max_len, 1.0, 1.0, 0, [0]), scorer_of(lambda text, answer: float(text == answer))
    task = Task(chat, sampling, scorer, "stop", tools=tools if functions else None, **changes)
    messages = [{"role": "user", "content": "Q"}, *[{"role": "assistant", "content": prefill}] * bool(prefill)]
    problem = dataclasses.replace(Problem("a.jsonl:1", messages, "5"), row={"level": 2})
    episodes = Episodes(task, SimpleNamespace(generate=generate, end_session=lambda: None), 0)
    prompt = Prompt(0, chat.encode([chat.prompt_text(messages)])[0], problem)
    return asyncio.run(episodes.play(prompt, "s", True, Peers())), requests


def results(sample):
    return [turn["content"] for turn in sample.turns if turn["role"] == "tool"]


@pytest.mark.parametrize(
    ("written", "reply"),
    [
        (HERMES, 'Well. <tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>' * 2),
        ("<tool_call>[{{ f | tojson }}]</tool_call>", '<tool_call>[{"name": "add", "arguments": {"a": 2}}]'),
        ('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', '{"name":"add","parameters":{"a":2}}'),
        ("[TOOL_CALLS] [{{ f | tojson }}]", '[TOOL_CALLS][{"name": "add", "arguments": {"a": 2}}]'),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", '[TOOL_CALLS]add[ARGS]{"a": 2}' * 2),
        (
            "<tool_call>\n<function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>\n{{ v }}\n"
            "</parameter>{% endfor %}</function>\n</tool_call>",
            "<tool_call><function=add><parameter=a>\n2\n</parameter></function></tool_call>",
        ),
    ],
)
def test_calls_are_read_as_the_template_writes_them(project, written, reply):
    chat = chat_for(project, template_that_writes(written, opener="<think></think>"))
    assert chat.calls_in(reply) == [Call("add", {"a": 2})] * reply.count("add")
    assert chat.calls_in('It is {"name": "add"}.') == []


def test_a_tokenizers_own_response_template_is_used(project):
    field = {
        "open": "CALL",
        "close": "DONE",
        "content": "json",
        "repeats": True,
        "transform": {"function": "{content}"},
    }
    config = json.loads((project / "tokenizer_config.json").read_text())
    config["response_template"] = {"start_anchor": "<assistant>", "fields": {"tool_calls": field}}
    (project / "tokenizer_config.json").write_text(json.dumps(config))
    chat = chat_for(project, template_that_writes("CALL{{ f | tojson }}DONE"))
    assert chat.calls_in('CALL{"name": "add", "arguments": {}}DONE') == [Call("add", {})]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHAT_TEMPLATE, "never tells the model of its tools"),
        (template_that_writes("{{ f.name }}({{ f.arguments }})"), "writes a tool call as .*no known format"),
        (template_that_writes(HERMES).replace("in messages", "in messages if m.role != 'tool'"), "leaves out"),
    ],
)
def test_a_template_that_cannot_carry_tools_is_refused(project, template, message):
    with pytest.raises(UserError, match=message):
        chat_for(project, template)


def test_submit_describes_tools_as_the_job_does_without_running_them(project):
    real = load_tools("own:TOOLS", RlToolCalls({}), project).schemas
    (project / "other.py").write_text("import only_in_the_image\nfrom own import add as plus\nTOOLS = (plus,)")
    assert json.dumps(schemas_from_source("other:TOOLS", project)) == json.dumps(real)
    assert json.dumps(real) in chat_for(project).prompt_text([{"role": "user", "content": "Q"}])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a: int", "a", r"own.py:3: the tool `add` has no type for `a`"),
        ("        a: One.\n", "", r"own.py:3: .*no description for the argument 'a'"),
        ("*,", "*rest,", r"own.py:3: .*by its name"),
        ("TOOLS", "TOOL", "there is no `TOOLS` in it. Did you mean `TOOL`"),
    ],
)
def test_a_tool_that_cannot_be_described_is_refused_with_its_line(project, old, new, message):
    (project / "own.py").write_text(ADD.replace(old, new))
    with pytest.raises(UserError, match=message):
        schemas_from_source("own:TOOLS", project)


def test_calls_run_side_by_side_and_only_the_models_tokens_are_trained(project):
    both = threading.Barrier(2, timeout=30)

    def plain(n):
        both.wait()
        return {"n": n}

    async def awaited():
        await asyncio.to_thread(both.wait)
        return "ok"

    replies = [calling("plain", n=1) + calling("awaited"), "5"]
    sample, requests = play(chat_for(project), replies, [plain, awaited])
    between = '<tool>{"n": 1}<eos><tool>ok<eos><assistant>'
    assert TOKENIZER.decode(sample.response_ids) == f"{replies[0]}<eos>{between}5<eos>"
    assert TOKENIZER.decode([sample.response_ids[n] for n in sample.generated_positions]) == f"{replies[0]}<eos>5<eos>"
    assert requests[1].prompt_ids == sample.prompt_ids + sample.response_ids[:-2]
    assert [call["function"]["name"] for call in sample.turns[0]["tool_calls"]] == ["plain", "awaited"]
    assert sample.reward == 1
    assert tool_metrics([sample]) == {"rollout/tool_calls_mean": 2, "rollout/tool_error_share": 0}


def test_the_model_is_told_what_went_wrong_and_may_go_on(project, caplog):
    release, cancelled = threading.Event(), threading.Event()

    def leave(code):
        sys.exit(code)

    def hang():
        release.wait()

    async def dawdle():
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.set()

    wrong = calling("absent") + calling("leave") + calling("leave", code="\ud800") + calling("hang") + calling("dawdle")
    replies = ['<tool_call>{"name": </tool_call>', wrong, "5"]
    sample, _ = play(chat_for(project), replies, [leave, hang, dawdle], {"timeout": 0.5})
    release.set()
    causes = ["cannot be read", "no tool `absent`", "missing a required", "SystemExit: ?", "took over", "took over"]
    assert all(
        text.startswith("Error: ") and cause in text for cause, text in zip(causes, results(sample), strict=True)
    )
    assert cancelled.wait(30)
    assert (sample.reward, tool_metrics([sample])["rollout/tool_error_share"]) == (1, 1)
    assert "test_tools.py:" in caplog.text


def echo(text="x"):
    return text


@pytest.mark.parametrize(("text", "limits", "answered"), [("x", {"max-rounds": 2}, 2), ("x" * 1500, {}, 0)])
def test_a_call_that_is_left_unanswered_counts_as_cut(project, text, limits, answered):
    sample, _ = play(chat_for(project), [calling("echo", text=text)] * 9, [echo], limits)
    assert (len(results(sample)), sample.truncated, sample.turns[-1]["role"]) == (answered, True, "assistant")


def test_a_call_may_start_in_the_prompt_but_not_stand_in_thinking(project):
    start, rest = calling("echo")[:15], calling("echo")[15:]
    sample, _ = play(chat_for(project), [rest, f"<think>{calling('echo')}</think>5"], [echo], prefill=start)
    assert results(sample) == ["x"]


def test_stop_strings_go_to_vllm_and_cut_the_reply_of_an_engine_that_ignores_them(project):
    chat = chat_for(project, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", tools="", stop=["5"])
    sample, (request,) = play(chat, ["5 or 6"])
    assert (sample.response_ids, sample.logprobs, sample.reward) == (TOKENIZER.encode("5"), [-1.0], 1)
    parameters = VllmDialect().body(request)["sampling_params"]
    assert (parameters["stop"], parameters["detokenize"]) == (["5", "\nuser:"], True)


GRADER = """
import asyncio
from math_verify import parse, verify
class Grader:
    def __init__(self, messages, answer, row, bonus):
        self.answer, self.worth, self.said = answer, row["level"] + bonus, []
    async def step(self, reply):
        await asyncio.sleep(0)
        self.said.append(reply)
        return "Sure?" if len(self.said) == 1 else None
    def reward(self):
        return self.worth * verify(parse(self.answer), parse(self.said[-1])) * len(self.said)
"""


def test_an_environment_gets_the_row_and_arguments_and_what_calls_no_tool(project):
    chat = chat_for(project)
    (project / "own.py").write_text(GRADER)
    environment = load_environment(RlEnvironment({"class": "own:Grader", "args": {"bonus": 0.5}}), project)
    sample, _ = play(chat, ["4", calling("echo"), r"$\frac{10}{2}$"], [echo], environment=environment)
    assert [turn["role"] for turn in sample.turns] == ["assistant", "user", "assistant", "tool", "assistant"]
    assert sample.reward == 5


@pytest.mark.parametrize(("given", "message"), [([], "needs `bonus`"), (["bonu"], "takes no `bonu`. Did you mean")])
def test_an_environments_arguments_are_judged_before_the_queue(project, given, message):
    (project / "own.py").write_text(GRADER)
    with pytest.raises(UserError, match=f"own.py:5: `Grader` {message}"):
        check_environment("own:Grader", project, arguments=given)


def test_the_shipped_task_is_solved_by_calling_its_tools(project):
    name, folder = "examples.warehouse.tools:TOOLS", ROOT / "examples/warehouse"
    tools = load_tools(name, RlToolCalls({}), ROOT)
    chat = load_chat(project, rl_settings(tools=name, chat_template=str(folder / "template.jinja")), ROOT)
    rows = map(json.loads, (folder / "test.jsonl").read_text().splitlines())
    assert chat.calls_in(calling("price", item="steel plate")) == [Call("price", {"item": "steel plate"})]
    question = next(row for row in rows if row["prompt"][-1]["content"] == "What does the steel plate cost?")
    assert tools.functions["price"]("steel plate") == question["answer"]
