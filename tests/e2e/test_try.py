"""`rollcall try` and `rollcall gym`, with the real tokenizer, data readers and reward workers."""

import json

import pytest
from tests.support.models import tiny_model
from tests.support.project import ENTRY, KEY, MASTER, project  # noqa: F401

pytestmark = pytest.mark.slow
REWARDS = """
def boxed(completion, answer):
    return float(f"boxed{{{answer}}}" in completion)

def blind(completion):
    return 0.5

def broken(completion):
    raise ConnectionError("the judge is down")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def task(project, model):  # noqa: F811
    entry = ENTRY.replace("org/tiny", str(model)).replace("{ gpus: 2, tp: 2 }", "{ gpus: 1 }")
    project.write(MASTER, entry + "      max-prompt-len: 64\n      max-response-len: 8\n      prompts-per-step: 2\n")
    rows = [{"prompt": f"{number} + 1?", "answer": number + 1} for number in (1, 2, 3, 2, 4)]
    project.write("prompts.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    project.write("mine.py", REWARDS)
    return project


def test_it_shows_the_prompt_and_each_verdict_in_the_form_that_the_reward_wants(task):
    status, out, err = task.run("try", KEY, "--set", "reward=mine:boxed", "--reply", "so \\boxed{2}\x1b[2J")
    assert status == 0, err
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "training (prompts.jsonl): 5 rows of 9 to 9 tokens, median 9" in lines
    assert any(line.startswith("| ") and "1 + 1?" in line for line in lines)
    first = lines.index("scored by mine:boxed:") + 1
    assert lines[first : first + 3] == ["right 1 \\boxed{2}", "empty 0", "wrong 0 \\boxed{3}"]
    assert lines[first + 3].startswith("yours 1 so") and "\x1b" not in out
    (note,) = [line for line in lines if line.startswith("note:")]
    assert "1 of 5 rows repeat an earlier one" in note and "prompts.jsonl:4 repeats" in note
    assert not (task.root / "runs").exists()


def test_it_points_out_blind_and_failing_rewards_and_a_list_that_is_an_axis(task):
    task.append(MASTER, "      reward: [mine:blind, mine:broken, math]\n")
    status, out, _ = task.run("try", KEY, "--json")
    blind, broken, sound = json.loads(out)
    assert status == 1
    assert "mine:blind cannot tell the right answer from a wrong one" in " ".join(blind["notes"])
    assert "cannot tell" not in " ".join(sound["notes"]) and not sound["errors"] and not blind["errors"]
    assert "`reward` is an axis" in " ".join(sound["notes"])
    (error,) = broken["errors"]
    assert "mine.py:9: the reward raised ConnectionError: the judge is down" in error


def test_one_blind_reward_among_several_is_named_and_a_refusal_still_shows_the_prompts(task):
    task.append(MASTER, "      rewards: {math: 1, 'mine:blind': 1}\n      eval: {data: {path: prompts.jsonl}}\n")
    status, out, err = task.run("try", KEY)
    assert (status, "held-out problems are trained on" in err) == (1, True), err
    assert "mine:blind gives the right answer, an empty reply and a wrong one the same score" in out
    assert "math gives" not in out and "held out (prompts.jsonl)" in out


def test_a_task_of_reasoning_gym_is_written_once_and_scored_by_its_own_scorer(task):
    pytest.importorskip("reasoning_gym")
    command = ["gym", "countdown", str(task.root / "data"), "--rows", "6", "--test-rows", "2", "--set", "max_numbers=4"]
    assert task.run(*command).status == 0
    train, test = (task.read(f"data/{split}.jsonl").splitlines() for split in ("train", "test"))
    assert (len(train), len(test), len({json.dumps(json.loads(row)["prompt"]) for row in train + test})) == (6, 2, 8)
    assert "train.jsonl exists" in task.run(*command).err
    assert "Did you mean `countdown`" in task.run("gym", "countdwn", "other").err
    assert "it has min_numbers" in task.run("gym", "countdown", "other", "--set", "most=1").err

    settings = ["--set", "reward=reasoning-gym", "--set", "max-prompt-len=1000"]
    assert "prompts.jsonl:1: the row has no `reasoning_gym` column" in task.run("try", KEY, *settings).err
    code = f"<answer>open('{task.root}/ran', 'w').write('')</answer>"
    outcome = task.run("try", KEY, *settings, "--set", "data.path=data/train.jsonl", "--reply", code, "--json")
    replies = json.loads(outcome.out)[0]["sources"][0]["rows"][0]["replies"]
    assert {each["kind"]: each["score"] for each in replies} == {"right": 1, "empty": 0, "wrong": 0.05, "yours": 0}
    assert not (task.root / "ran").exists()
