"""One job with its own template, rewards and evaluation settings, through the runner."""

import json

import pytest
from tests.support.jobs import fork_runner, run_folder, small_job
from tests.support.models import tiny_model

from rollcall.spec import JobResult

pytestmark = pytest.mark.slow
REWARDS = """
def cost(completion, answer):
    if answer == "1":
        raise ConnectionError("the judge is down")
    return {"score": -1.0 - len(completion) / 100, "letters": len(completion)}

def held_out(completion, answer):
    return {"a": -2.0, "b": -4.0}[answer]

def constant(logprobs, rollout_logprobs, *, value):
    return logprobs - rollout_logprobs + value
"""


def test_what_the_model_reads_and_how_it_is_scored(tmp_path):
    evaluation = {"data": {"path": "test.csv"}, "reward": "mine:held_out", "samples-per-prompt": 2}
    spec = small_job(
        tmp_path,
        tiny_model(tmp_path / "model"),
        data={"shuffle": False, "long-prompts": "drop"},
        eval=evaluation | {"temperature": 1.0, "top-k": 1},
        reward="mine:cost",
        on_failure="skip",
        steps=1,
        loss="mine:constant",
        loss_args={"value": 7},
        rollout={"engine": "embedded", "logprob-samples": 1},
        model_config={"rope_theta": 50.0},
        max_prompt_len=20,
        chat_template="mine.jinja",
        chat_template_kwargs={"cue": "So"},
    )
    template = "{% for m in messages %}{{ m.content }}<user>{% endfor %}{{ cue }}"
    (tmp_path / "mine.jinja").write_text(template)
    (tmp_path / "mine.py").write_text(REWARDS)
    (tmp_path / "test.csv").write_text("prompt,answer\nOne?,a\nTwo?,b\nThree?,unknown\n")
    folder = run_folder(tmp_path / "run", spec)
    runner = fork_runner(folder)
    output, _ = runner.communicate()
    assert runner.returncode == 0, output

    trained, scored = (
        [json.loads(line) for line in (folder.samples / name).read_text().splitlines()]
        for name in ("step-000000.jsonl", "eval-000001.jsonl")
    )
    assert trained[0]["prompt"] == "Say word 0.<user>So"
    assert [row["reward"] for row in trained[4:]] == [None] * 4
    assert [row["reward"] for row in scored] == [-2, -2, -4, -4, None, None]
    assert len({row["completion"] for row in trained[:4]}) == 4
    assert scored[0]["completion_ids"] == scored[1]["completion_ids"]
    (metrics,) = folder.read_metrics()
    assert metrics["rollout/reward_mean"] == pytest.approx(sum(row["reward"] for row in trained[:4]) / 4)
    assert metrics["reward/letters"] == sum(row["reward_parts"]["letters"] for row in trained[:4]) / 4
    assert metrics["train/loss"] == pytest.approx(7, abs=1e-4)  # so the engine has the trainer's `model-config`
    assert json.loads((folder.export / "config.json").read_text())["rope_parameters"]["rope_theta"] == 50
    assert 'mine.py", line 4, in cost' in output
    assert metrics["eval/reward_mean"] == -3
    assert metrics["eval/truncated_share"] == sum(row["truncated"] for row in scored) / 6 > 0
    summary = JobResult.read(folder.result).summary
    assert [summary[name] for name in ("failed_samples", "eval_failed_samples", "dropped_prompts")] == [4, 2, 1]
    assert (folder.export / "chat_template.jinja").read_text() == template
    assert json.loads((folder.export / "generation_config.json").read_text())["eos_token_id"] == [0, 2]
