"""The model and the sweep get what the user wrote, or the line is refused."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.project import ENTRY, MASTER

from rollcall.config.reader import read_document

DATA = "data: { path: prompts.jsonl }"


def read(text):
    return read_document("f", text.encode())


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (r'a: "Put it in \boxed{}."', 1, r"`\b` of `\boxed`"),
        (r'{"a": ["fine", "2 \times 3"]}', 1, r"`\t` of `\times`"),
        ('a: 1\nb: &b "Use\n  \\frac12"\nc: *b', 2, r"`\frac`"),
        (r'a: "$x \neq 0$"', 1, r"`\neq`"),
        (r'a: "\Pi"', 1, r"`\Pi`"),
        (r'a: "\bar{x} and \\boxed{}"', 1, r"`\bar`"),
        (r'a: "\underline{x}"', 1, "single quotes"),
        (r'a: "\ud83d"', 1, "both halves"),
        ("a: [1,024]", 1, "`1024`"),
        ("a: [512, 1,500]", 1, "`1500`"),
        ("a: [16,384]", 1, "`16384`"),
        ("a: [1,000,000]", 1, "`1000000`"),
        ("a: [512,1,024,64]", 1, "Leave the commas out"),
        ("a: [--max-model-len, 4,096]", 1, "`4096`"),
        ("a: [0,5, 0,7]", 1, "`0.5`"),
        ("system-prompt: Put the answer after ####", 1, "ends before `####`"),
        ("system-prompt: Answer #### 42\nb: 1", 1, "ends before `####`"),
        ("system-prompt: #### comes first", 1, "ends before `####`"),
        ("system-prompt: You are the #1 solver", 1, "ends before `#1`"),
        ("system-prompt: Put the answer after\n  #### and stop", 1, "ends before `####`"),
        ("system-prompt:\n- Be brief\n- Use ## as a heading", 3, "ends before `##`"),
        (".shared: &prompt End with #### and a number", 1, "ends before `####`"),
    ],
)
def test_what_would_be_misread_is_refused_at_its_line(text, line, words):
    problem, *_ = read(text).problems
    assert problem.place.line == line
    assert words in f"{problem.message} {problem.fix}"


@pytest.mark.parametrize(
    "text",
    [
        r"a: 'Put it in \boxed{}.'",
        r'a: "Put it in \\boxed{}.\nThen stop.\ttoday\nnot now"',
        r'a: Put it in \boxed{} "so"',
        "a: |\n  \\boxed{}\n  #### 42\n",
        "a: [128,256]",
        "a: [128,256, 512]",
        "a: [1,2,4,8,16,32,64,128,256]",
        "a: [0,1, 2,3]",
        "a: [0,100]",
        "a: [0.5,0.7, 1,0.25]",
        "a: [1, 500, 2, 500]",
        "system-prompt: Be brief.  # as in the paper, #2",
        "system-prompt: Be brief.  ## as in the paper",
        "system-prompt: 'After ####' #### a comment",
        "system-prompt: Be brief.\n#### a heading\nb: 1",
        "system-prompt: |\n  Be brief.\n#### a heading\nb: 1",
        "steps: 4 #### a comment",
        "description: Mend the router #123",
    ],
)
def test_ordinary_yaml_stays_as_it_is(text):
    document = read(text)
    assert (document.problems, document.value) == ([], yaml.safe_load(text))


@pytest.mark.parametrize(
    ("typed", "mended", "meant"),
    [
        (r'"Use \boxed{}."', r'"Use \\boxed{}."', r"Use \boxed{}."),
        ("Answer after #### please", "'Answer after #### please'", "Answer after #### please"),
    ],
)
def test_no_job_has_a_damaged_prompt_and_the_advice_mends_it(project, typed, mended, meant):
    project.edit(DATA, f"data:\n        path: prompts.jsonl\n        system-prompt: {typed}")
    assert project.found() == [("schema", "blocking", 14)]
    assert project.run("plan").status == 1
    project.edit(typed, mended)
    assert project.plan()[0]["settings"]["data"]["system-prompt"] == meant


def test_set_is_held_to_the_same(project):
    assert "Write `1024`" in project.run("plan", "--set", "max-response-len=[1,024, 2,048]").err
    assert len(project.plan("--set", "max-response-len=[128,256]")) == 2
    prompt = r"Use \boxed{} or #### 😀"
    assert project.plan("--set", f"data.system-prompt={prompt}")[0]["settings"]["data"]["system-prompt"] == prompt


@pytest.mark.parametrize("name", ["model-prefix", "runner", "precision"])
def test_a_list_is_not_taken_for_one_name(project, name):
    outcome = project.run("plan", "--set", f"{name}=[A,B]")
    assert (outcome.status, "cannot be an axis" in outcome.err) == (1, True)


def test_a_master_file_that_json_wrote_keeps_its_emoji(project):
    entry = yaml.safe_load(ENTRY.replace(DATA, "data: { path: prompts.jsonl, system-prompt: Smile 😀 }"))
    project.write(MASTER, json.dumps(entry, indent="\t").encode())
    assert project.plan()[0]["settings"]["data"]["system-prompt"] == "Smile 😀"


def test_a_surrogate_pair_is_one_only_between_double_quotes_and_moves_no_column():
    pair = r"\ud83d\uDE00"
    document = read(f"""{{"{pair}": '{pair}', b: {pair}, c: "{pair}", c: 1}}""")
    assert document.value == {"😀": pair, "b": pair, "c": "😀"}
    assert document.problems[0].place.column == document.text.rindex("c: 1") + 1


@given(st.lists(st.sampled_from(["\\", "😀", "\U000f0000", "ud83d", "ude00", "é", '"', "\n", " #### "])).map("".join))
@settings(derandomize=True, max_examples=100, deadline=None)
def test_what_json_writes_is_read_back(text):
    document = read(json.dumps({"system-prompt": text}))
    assert (document.problems, document.value) == ([], {"system-prompt": text})
