"""Files as people save them give the same jobs as a clean one, or a message that names the cause."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.project import ENTRY, MASTER

from rollcall.config.reader import read_document

SAVED = {
    "utf-8 with a mark": codecs.BOM_UTF8 + ENTRY.encode(),
    "crlf": ENTRY.replace("\n", "\r\n").encode(),
    "utf-16": ENTRY.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian, no mark": ENTRY.encode("utf-16-be"),
    "document markers": f"%YAML 1.1\n---\n{ENTRY}...\n---\n".encode(),
    "no last newline": ENTRY.rstrip().encode(),
    "quoted number": ENTRY.replace("gpus: 2", 'gpus: "2"').encode(),
    "underscore": ENTRY.replace("steps: 24", "steps: 2_4").encode(),
    "leading zero": ENTRY.replace("steps: 24", "steps: 024").encode(),
    "hexadecimal": ENTRY.replace("steps: 24", "steps: 0x18").encode(),
    "whole float": ENTRY.replace("steps: 24", "steps: 2.4e1").encode(),
    "no": ENTRY.replace("multinode: false", "multinode: no").encode(),
    "quoted boolean": ENTRY.replace("multinode: false", 'multinode: "False"').encode(),
    "defaults spelt out": ENTRY.replace("tp: 2", "tp: 2, lr: 1e-6, temperature: 1, max-tokens-per-gpu: 8_192").encode(),
    "anchors": (
        "x-common: &common {precision: bf16, runner: cpu}\n.row: &row {gpus: &two 2, tp: *two}\n"
        + ENTRY.replace("  precision: bf16", "  <<: *common").replace("{ gpus: 2, tp: 2 }", "*row")
    ).encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_saved_another_way_gives_the_same_jobs(project, content):
    clean = project.plan()
    project.write(MASTER, content)
    assert project.plan() == clean
    assert project.check() == []


def test_yml_files_and_the_github_folder_are_found(project):
    clean = project.plan()
    (project.root / ".github/configs").mkdir(parents=True)
    for path in list((project.root / "configs").iterdir()):
        path.rename(project.root / ".github/configs" / path.with_suffix(".yml").name)
    assert project.plan() == clean


def test_text_that_looks_like_a_number_or_a_boolean_is_kept_as_written(project):
    project.edit("prompts.jsonl }", "prompts.jsonl, subset: 1.10, split: no, prompt-key: true }")
    project.edit("steps: 24", "rollout: { extra-args: [--x, 010, --y, 1e-6] }")
    resolved = project.plan()[0]["settings"]
    assert [resolved["data"][key] for key in ("subset", "split", "prompt-key")] == ["1.10", "no", "true"]
    assert resolved["rollout"]["extra-args"] == ["--x", "010", "--y", "1e-6"]


@pytest.mark.parametrize(
    ("old", "new", "line", "column", "words"),
    [
        ("  runner: node", "\trunner: node", 5, 1, "tab"),
        ("  runner: node", "\xa0\xa0runner: node", 5, 1, "non-breaking space"),
        (
            "  runner: node",
            "  runner: node\n  runner: cpu",
            6,
            3,
            "duplicate key `runner`: it is already set on line 5",
        ),
        ("  runner: node", "<<<<<<< HEAD\n  runner: a\n=======\n  runner: b\n>>>>>>> x", 5, 1, "merge-conflict"),
        ("  runner: node", "  runner:\xa0node", 5, 9, "non-breaking space"),
        ("  image: ", "  image:\xa0", 2, 8, "non-breaking space"),
        ("tiny-bf16-h100-vllm:", "```yaml\ntiny-bf16-h100-vllm:", 1, 1, "Markdown fence"),
        ("name: first", "name: my first", 11, 13, "ASCII letters"),
        ("tp: 2 }", "tp: 2", 15, 9, "Close the bracket"),
        ("tp: 2 }", "tp:2 }", 15, 20, "no space after its colon"),
        ("tp: 2 }", "tp: 2 }\n---\nb: 1", 16, 1, "second YAML document"),
        ("steps: 24", "steps: *many", 13, 14, "names no anchor"),
        ("steps: 24", "steps: !!python/name:os.system 24", 13, 14, "tag"),
        ("steps: 24", "steps: 2\x004", 13, 15, "control character"),
        ("steps: 24", "steps:", 13, 7, "has no value"),
        ("steps: 24", "steps: 2.5", 13, 14, "whole number"),
        ("steps: 24", "steps: true", 13, 14, "whole number"),
        ("steps: 24", "steps: -1", 13, 14, "at least 0"),
        ("steps: 24", "steps: []", 13, 7, "is empty"),
        ("steps: 24", "lr: .nan", 13, 11, "must be a number"),
        ("steps: 24", "lr: 1e999", 13, 11, "must be a number"),
        ("steps: 24", "lr: [1e-6, high]", 13, 18, "must be a number"),
        ("steps: 24", "time-limit: 4:00", 13, 19, "four minutes"),
        ("steps: 24", "time-limit: 0h", 13, 19, "length of time"),
        ("steps: 24", "logp: fussed", 13, 13, "Did you mean `fused`?"),
        ("steps: 24", "max_response_len: 5", 13, 7, "Did you mean `max-response-len`?"),
        ("  model: org", "  modle: org", 3, 3, "Did you mean `model`?"),
        ("  scenarios:", "  scenario:", 9, 3, "Did you mean `scenarios`?"),
        ("    rl:", "    chat:", 10, 5, "unknown key `chat`"),
        ("  precision: bf16\n", "", 1, 1, "lacks the key `precision`"),
        ("      data: { path: prompts.jsonl }\n", "", 11, 7, "lacks `data`"),
        ("      - { gpus", "        { gpus", 14, 7, "must be a list"),
    ],
)
def test_a_mistake_is_reported_once_at_its_place(project, old, new, line, column, words):
    project.edit(old, new)
    (finding,) = project.check()
    assert (finding["rule"], finding["file"], finding["line"], finding["column"]) == ("schema", MASTER, line, column)
    assert words in f"{finding['message']} {finding['fix']}"
    assert project.run("plan").status == 1


def test_another_encoding_is_named(project):
    project.write(MASTER, f"# café\n{ENTRY}".encode("latin-1"))
    assert "UTF-8" in project.check()[0]["fix"]


def test_an_empty_master_file_is_a_warning(project):
    project.write("configs/more-master.yaml", "")
    assert project.found() == [("schema", "warning", 1)]


def test_runners_may_be_a_flat_list_of_labels_but_not_misspelt(project):
    project.write("configs/runners.yaml", "node: [node_0, node_1]")
    assert project.found("--select", "schema,runner") == [("runner", "info", 5)]
    project.write("configs/runners.yaml", "runers: {node: {executor: local, launcher: none}}")
    assert project.check("--select", "schema")[0]["fix"] == "Did you mean `runners`?"


def test_a_key_in_two_files_is_a_duplicate(project):
    project.write("configs/more-master.yaml", ENTRY)
    (finding,) = project.check()
    assert "duplicate key" in finding["message"]


def test_a_fault_in_an_anchor_is_reported_once(project):
    project.edit("tiny-bf16-h100-vllm:", "tiny-bf16-h100-vllm: &base")
    project.edit("steps: 24", "steps: many")
    project.append(MASTER, "tiny-bf16-h100-vllm-b: *base\ntiny-bf16-h100-vllm-c: {<<: *base}\n")
    assert project.found() == [("schema", "blocking", 13)]


LAUGHS = "".join(f".a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'lol'] * 9)}]\n" for n in range(12))
TOWER = ".a0: &a0 [x]\n" + "".join(f".a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
SWEEP = ENTRY.replace(
    "tp: 2", ", ".join(f"{name}: {list(range(1, 100))}" for name in ("seed", "steps", "kl-coef", "top-k"))
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("#" * (8 * 2**20 + 1), "larger than the limit"),
        ("a: " + "[" * 100_000, "deeper than the limit"),
        (TOWER, "deeper than the limit"),
        (LAUGHS, "aliases expand"),
        ("a: &a [*a]", "names no anchor"),
        (SWEEP, "96,059,601 jobs"),
    ],
    ids=["size", "nesting", "nesting by alias", "alias expansion", "recursion", "jobs"],
)
def test_limits(project, content, words):
    project.write(MASTER, content.encode())
    assert words in project.check()[0]["message"]
    assert words in project.run("plan").err


@given(st.text(alphabet="ab1:-[]{},&*<!?|>#'\" \n\t%", max_size=40) | st.text(max_size=20))
@settings(derandomize=True, max_examples=200, deadline=None)
def test_any_text_is_read_or_explained(text):
    document = read_document("f", text.encode())
    assert document.readable or document.problems
    assert all(problem.place.line >= 1 and problem.fix for problem in document.problems)
