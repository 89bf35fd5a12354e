"""What entries name in the project, and the slips of someone who comes from another trainer."""

import pytest
from tests.support.project import KEY, MASTER

RUNNERS = "configs/runners.yaml"


@pytest.mark.parametrize(
    ("path", "fix"),
    [("promtps.jsonl", "Did you mean `prompts.jsonl`?"), ("prompts", "Did you mean `prompts.jsonl`?")],
)
def test_a_slip_in_a_data_path_is_shown_at_its_line(project, path, fix):
    project.edit("prompts.jsonl", path)
    assert [(f["rule"], f["line"], f["fix"]) for f in project.check()] == [("project-files", 12, fix)]


@pytest.mark.parametrize("path", ["/cluster/only.jsonl", "../beside.csv", "openai/gsm8k"])
def test_data_that_may_be_elsewhere_is_left_to_submit(project, path):
    project.edit("prompts.jsonl", path)
    assert project.check() == []


@pytest.mark.parametrize(
    ("setting", "source", "severity", "text"),
    [
        ("reward: own:f", "def f(answer, expected): ...", None, ""),
        ("reward: own:f", "def f(prompts, completions, **more): ...", None, ""),
        ("reward: own:f", "async def f(args, sample, **more): ...", "blocking", "once for each sample"),
        ("reward: own:f", "def f(completion, row): ...", "warning", "put `*,` before it"),
        ("reward: own:f", "def f(completion, *, promt): ...", "blocking", "Did you mean `prompt`"),
        ('rewards: {math: 1, "own:g": 2}', "def f(a, b): ...", "blocking", "no function `g`"),
        ("rewards: {maths: 1}", "", "blocking", "names no reward"),
        ("rewards: {math: 0}", "", "blocking", "nothing would be learned"),
        ("reward: math\n      rewards: {length-penalty: 1}", "", "blocking", "both `reward` and `rewards`"),
        (
            'rewards: {math: 1, "own:f": [0, 0.5]}\n      reward-args: {limit: [1, 2]}',
            "def f(a, *, limit): ...",
            None,
            "",
        ),
        (
            "reward-args: {limt: 1}\n      reward: own:f",
            "def f(a, b, limit=1): ...",
            "blocking",
            "Did you mean `limit`",
        ),
        ("reward-args: {overlong_buffer: 99999}\n      reward: length-penalty", "", "blocking", "Lower it"),
        ("reward-args: {test_timeout: soon}\n      reward: python-tests", "", "blocking", "a number above 0"),
        ("reward: own:f", "def f(answer, completion): ...", "blocking", "own.py:1: write the reward as"),
        ("reward: own.py:f", "def f(a, b): ...", "blocking", "Write `own:f`"),
        ("reward: own.f", "def f(a, b): ...", "blocking", "`module:function`"),
        ("reward: other:f", "", "warning", "there is no file other.py"),
        ("environment: {class: 'own:Game'}", "class Gamer: ...", "blocking", "Did you mean `Gamer`"),
    ],
)
def test_the_users_code_is_judged_at_the_line_that_names_it(project, setting, source, severity, text):
    project.write("own.py", source)
    project.edit("steps: 24", setting)
    found = [(f["severity"], f["line"], text in f["message"] + f["fix"]) for f in project.check()]
    assert found == ([(severity, 13, True)] if severity else [])


def test_renaming_a_reward_is_a_new_fault_of_an_untouched_entry(project):
    project.write("own.py", "def brief(a, b): ...")
    project.edit("steps: 24", "reward: own:brief")
    project.commit()
    project.edit("brief", "short", "own.py")
    assert project.found("--base", "HEAD") == [("project-files", "blocking", 13)]


@pytest.mark.parametrize(
    ("file", "old", "new", "fix"),
    [
        (MASTER, "steps: 24", "learning_rate: 1e-6", "Did you mean `lr`?"),
        (MASTER, "steps: 24", "num_generations: 4", "Did you mean `samples-per-prompt`?"),
        (MASTER, "tp: 2", "lr: 1e-5, 3e-5", "Put several values in `[…]`"),
        (MASTER, "steps: 24", "lr: 1e5", "at most 1"),
        (MASTER, "steps: 24", "eval: {data: prompts.jsonl}", "Write `{path: prompts.jsonl}`"),
        (MASTER, "steps: 24", "bad-words: [no]", "have the reward punish"),
        (MASTER, "runner: node", "runner: cpu", "Remove `gpus`"),
        (MASTER, "  image: vllm/vllm-openai:v0.26.0\n", "", "Add `image`. "),
        (RUNNERS, "arch: aarch64", "sbatch: {--requeue: true}", "without the leading dashes"),
        (RUNNERS, "arch: aarch64", "mounts: [~/models]", "without `~`"),
        (RUNNERS, "arch: aarch64", "env: [HF_HOME=/scratch]", "give only its name"),
    ],
)
def test_a_newcomers_slip_gets_its_own_fix(project, file, old, new, fix):
    project.edit(old, new, file)
    (finding,) = project.check()
    assert fix in finding["fix"]


def test_a_key_is_not_renamed_to_one_that_is_taken(project):
    project.append(MASTER, project.read(MASTER).replace(KEY, "capitals").replace("runner: node", "runner: h100"))
    (finding,) = project.check("--select", "model-prefix")
    assert f"`{KEY}-capitals`" in finding["fix"]


def test_a_misspelt_model_is_held_against_the_cache(project):
    project.edit("org/tiny", "org/tniy")
    assert "Did you mean `org/tiny`?" in project.submission(offline=True).findings[0].message
