"""A distillation is judged before the queue, and its teacher is an input like its model."""

import json

import pytest
from tests.support.project import QWEN3_30B

from rollcall.cluster.images.container import model_paths
from rollcall.spec import RunFolder
from rollcall.sweep.outdated import why_outdated

DISTILL = "algorithm: distill\n      teacher: ./teacher"
DENSE = {"model_type": "llama", "vocab_size": 1000, "hidden_size": 2048, "intermediate_size": 8192}
DENSE |= {"num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096}


@pytest.fixture
def distilling(project):
    project.edit("org/tiny", "./student")
    project.edit("steps: 24", DISTILL)
    project.write("student/config.json", json.dumps(DENSE | {"num_hidden_layers": 2}))
    project.write("teacher/config.json", json.dumps(DENSE))
    return project


def messages(project):
    return [finding["message"] + " " + finding["fix"] for finding in project.check()]


def test_it_needs_no_reward_and_one_sample_a_prompt(distilling):
    assert messages(distilling) == []
    (job,) = distilling.submission(offline=True).jobs
    assert (job.spec.rl.reward, job.spec.rl.samples_per_prompt, job.spec.rl.global_batch_size) == ("none", 1, 8)


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("algorithm: distill", "Add `teacher`"),
        ("teacher: ./teacher", "set `algorithm: distill`"),
        ("samples-per-prompt: 1", "with one nothing would be learned"),
        ("reward: none", "would learn nothing"),
        (f"{DISTILL}\n      kl-coef: 0.1", "does not go with `distill`"),
        (f"{DISTILL}\n      eval: {{data: {{path: prompts.jsonl}}}}", "Set `eval.reward`"),
        (f"{DISTILL}\n      eval: {{data: {{path: prompts.jsonl}}, reward: math}}", None),
        (f"{DISTILL}\n      rewards: {{math: 1, exact: 1}}", None),
    ],
)
def test_settings(distilling, setting, text):
    distilling.edit(DISTILL, setting)
    assert [text in message for message in messages(distilling)] == [True] * bool(text)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"vocab_size": 999}, "teacher ./teacher: it has 999 tokens"),
        ({"model_type": "gpt2"}, "teacher ./teacher: its model_type is `gpt2`"),
        ({"num_key_value_heads": 1}, "teacher ./teacher: tp 2 does not divide its 1 key-value heads"),
        ({"max_position_embeddings": 512}, "is 2048. Lower them."),
    ],
)
def test_the_teachers_config(distilling, changes, text):
    distilling.write("teacher/config.json", json.dumps(DENSE | changes))
    assert [text in message for message in messages(distilling)] == [True]


def test_the_estimate_holds_the_teacher(distilling):
    distilling.edit("gpus-per-node: 8 }", "gpus-per-node: 8, gpu-memory-gib: 24 }", "configs/runners.yaml")
    assert messages(distilling) == []
    distilling.write("teacher/config.json", json.dumps(QWEN3_30B))
    (message,) = messages(distilling)
    assert "the job cannot fit" in message and " + teacher 5" in message  # without `ep`, each GPU has all its experts


def test_the_teacher_is_mounted_and_its_change_outdates_a_result(distilling, tmp_path):
    (job,) = distilling.submission(offline=True).jobs
    assert (distilling.root / "teacher").resolve() in model_paths(job.spec)
    assert why_outdated(job.spec, RunFolder(tmp_path), distilling.root) is None
    distilling.write("teacher/config.json", json.dumps(DENSE | {"rope_theta": 5}))
    assert why_outdated(job.spec, RunFolder(tmp_path), distilling.root) == "./teacher has changed"
    assert distilling.submission(offline=True).jobs[0].id != job.id
