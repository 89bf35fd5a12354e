"""One job with a mix, `epochs` and two held-out sets, from its config to its report."""

import gzip
import json
import os
import pty
import shutil

import pytest
from tests.support.models import tiny_model
from tests.support.sweeps import SweepProject

pytestmark = pytest.mark.slow
REWARDS = """
def by_answer(completion, answer):
    return float(answer)

def odd(completion, answer):
    return float(sum(completion.encode()) % 2)
"""


def lines(name, count, answer, key="prompt"):
    return "".join(json.dumps({key: f"{name} {n}", "answer": answer}) + "\n" for n in range(count))


def test_each_source_and_set_has_its_own_reward_and_figures(tmp_path):
    project = SweepProject(tmp_path / "project", scripted=False)
    tiny_model(project.root / "model")
    project.write("mine.py", REWARDS)
    project.write("others.py", "def seven(completion, answer):\n    return 7.0\n")
    project.write("sums/0.jsonl", lines("first", 3, "2"))
    project.write("sums/1.jsonl", lines("second", 3, "2"))
    (project.root / "code.jsonl.gz").write_bytes(gzip.compress(lines("code", 3, "x", "task").encode()))
    project.write("easy.jsonl", lines("easy", 3, "5"))
    project.write("hard/test.jsonl", lines("hard", 6, "x", "question"))
    mix = [{"path": "sums/", "weight": 3}, {"path": "code.jsonl.gz", "prompt-key": "task", "reward": "others:seven"}]
    hard = {"data": {"path": "hard/*.jsonl", "prompt-key": "question"}, "reward": "mine:odd", "max-response-len": 6}
    sets = {"easy": {"data": {"path": "easy.jsonl"}}, "hard": hard | {"samples-per-prompt": 4, "pass-at": [1, 4]}}
    sizes = {"prompts_per_step": 4, "samples_per_prompt": 2, "max_response_len": 2, "rollout": {"engine": "embedded"}}
    project.configure(data={"mix": mix}, eval={"sets": sets}, reward="mine:by_answer", epochs=1, steps=50, **sizes)
    project.rollcall("run", "--offline", "-y")

    (folder,) = (path.parent for path in project.runs.glob("*/spec.json"))
    metrics, trained, scored = (
        [json.loads(line) for line in (folder / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "samples/step-000000.jsonl", "samples/eval-000003.jsonl")
    )
    assert [row["rollout/epoch"] for row in metrics] == [4 / 9, 8 / 9, 12 / 9]
    assert sorted((row["source"], row["reward"]) for row in trained) == [("code", 7)] * 2 + [("sums", 2)] * 6
    assert all(row["source"] == "sums" or "code" in row["prompt"] for row in trained)
    last = metrics[-1]
    assert [last[f"rollout/{name}"] for name in ("sums/reward_mean", "code/reward_mean", "code/share")] == [2, 7, 0.25]
    assert [max(len(row["completion_ids"]) for row in part) for part in (scored[:3], scored[3:])] == [2, 6]
    groups = [[row["reward"] for row in scored[start : start + 4]] for start in range(3, 27, 4)]
    assert last["eval/hard/pass_at_4"] == pytest.approx(sum(map(max, groups)) / 6)
    assert last["eval/hard/pass_at_4"] > last["eval/hard/pass_at_1"] == pytest.approx(sum(map(sum, groups)) / 24)
    assert last["eval/reward_mean"] == pytest.approx((3 * 5 + 6 * last["eval/hard/reward_mean"]) / 9)

    said = project.rollcall("report")
    assert all(words in said for words in ("3 held-out prompts of easy", "6 held-out prompts of hard", "pass@4"))
    table = next(project.runs.glob("reports/*/report.md")).read_text()
    assert all(words in table for words in ("last eval, hard pass@4", "last reward, code"))

    # The job's copy of the shards outlives the project's, and a further shard or an edited reward is another job.
    def planned():
        return json.loads(project.rollcall("plan", "--json"))[0]["id"]

    ids = [planned()]
    for name, text in (("sums/2.jsonl", lines("third", 1, "2")), ("others.py", "def seven(text, answer): return 8")):
        project.write(name, text)
        ids.append(planned())
    assert ids[0] == folder.name
    assert len(set(ids)) == 3
    shutil.rmtree(project.root / "sums")
    copy = json.loads((folder / "spec.json").read_text())["settings"]["data"]["mix"][0]["path"]
    assert sorted(os.listdir(copy)) == ["0.jsonl", "1.jsonl"]  # noqa: PTH208


def test_submit_draws_its_progress_on_a_terminal_only(tmp_path):
    project = SweepProject(tmp_path / "project", scripted=False)
    tiny_model(project.root / "model")
    project.write("site/sitecustomize.py", "import rollcall_runner.tasks.data.progress as p\np._QUIET_SECONDS = 0")
    project.environment["PYTHONPATH"] = str(project.root / "site")
    project.configure(rollout={"engine": "embedded"})
    screen, terminal = pty.openpty()
    process = project.start("submit", "--dry-run", "--offline", stderr=terminal)
    output = process.communicate()[0]
    os.close(terminal)
    drawn = os.read(screen, 2**16).decode()
    os.close(screen)
    assert process.returncode == 0, drawn
    assert "Reading data.jsonl" in drawn
    assert "Reading" not in output
