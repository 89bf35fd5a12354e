import json
import shutil
from pathlib import Path

import pytest
from tests.support.project import project as sandbox  # noqa: F401

import rollcall
from rollcall.api import samples

JOB = "38e072e1a543"


@pytest.fixture
def stored(sandbox):  # noqa: F811
    """Has the runs of release 0.1, of which one made three steps of four samples."""
    shutil.copytree(Path(__file__).parents[1] / "formats/0.1/runs", sandbox.root / "runs")
    return sandbox


def rows(stored, *options):
    outcome = stored.run("samples", JOB[:4], "--json", *options)
    assert outcome.status == 0, outcome.err
    return [(row["step"], row["reward"]) for row in map(json.loads, outcome.out.splitlines())]


def test_steps_count_from_one_and_rewards_select(stored):
    second = [reward for _, reward in rows(stored, "--step", "2")]
    assert second[:3] == [0.45, 0.77, 0.27]
    assert {step for step, _ in rows(stored)} == {3}
    assert rows(stored, "--step", "2", "--worst", "-n", "1") == [(2, 0.27)]
    assert rows(stored, "--step", "2", "-n", "2") == [(2, max(second)), (2, 0.27)]
    assert rows(stored, "--step", "2", "--min-reward", "0.4", "--max-reward", "0.45") == [(2, 0.45)]
    assert [step for step, _ in rows(stored, "--step", "2-9", "--best", "-n", "1")] == [2, 3]
    assert rows(stored, "--eval", "--step", "all", "--contains", "2 + 3") == [(0, 0.64), (3, 0.64)]
    assert not rows(stored, "--failed")
    assert len(rollcall.load(stored.root).samples(stored.root / "runs" / JOB, step="all", truncated=True)) == 12


def test_a_reply_cannot_steer_the_terminal_and_damage_hides_no_other_line(stored):
    stored.append(f"runs/{JOB}/samples/step-000001.jsonl", '{"version": 1, "reward": "\n')
    outcome = stored.run("samples", JOB, "--step", "2")
    assert "step 2: 4 samples, mean reward 0.530" in outcome.out and "user:      2 + 3?" in outcome.out
    assert outcome.out.replace("\n", "").isprintable()
    assert "step-000001.jsonl:5: this is no sample" in outcome.err


def test_following_shows_each_step_once_and_again_if_a_requeue_has_undone_it(stored, monkeypatch):
    metrics = stored.root / "runs" / JOB / "metrics.jsonl"
    lines = metrics.read_text().splitlines(keepends=True)
    monkeypatch.setattr(samples, "poll", lambda *_: (metrics.write_text("".join(lines[:n])) for n in (1, 2, 2, 1, 3)))
    assert [step for step, _ in rows(stored, "--follow", "--step", "all", "-n", "1")] == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([JOB, "--step", "0"], "has no samples at step 0, only at steps 1-3."),
        ([JOB, "--eval", "--step", "2"], "has no evaluation at step 2, only at steps 0, 3."),
        ([JOB, "--step", "3-1"], "is no step"),
        ([JOB, "--min-reward", "1", "--max-reward", "0"], "No reward is at least 1 and at most 0"),
        (["8e5c"], "only `rl` jobs have samples"),
        (["sweep-1"], f"has 3 jobs. Give the id of one, or add a setting that tells it from the others:\n  {JOB}"),
        (["./nowhere"], "is no run folder"),
    ],
)
def test_what_cannot_be_shown_says_why(stored, arguments, said):
    outcome = stored.run("samples", *arguments)
    assert (outcome.status, said in outcome.err) == (1, True), outcome.err
