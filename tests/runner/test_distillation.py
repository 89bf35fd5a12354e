"""On-policy distillation against transformers, in several layouts, and as a whole job."""

import json

import pytest
import torch
from benchmarks import distillation
from tests.support import layout_cases
from tests.support.jobs import small_job
from tests.support.models import tiny_model
from tests.support.samples import copied, made_up_samples, reference_logprobs, reference_model
from tests.support.sweeps import SweepProject
from tests.support.trainers import trainer_for

from rollcall_runner.preflight import problems

pytestmark = pytest.mark.slow
# Another family, width and depth than the student's, with a padded vocabulary.
TEACHER = {"hidden_size": 96, "num_hidden_layers": 4, "vocab_size": 271, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("teacher"), "qwen3", **TEACHER)


@pytest.mark.parametrize("logp", ["native", "fused"])
def test_the_gradient_is_the_policy_gradient_of_each_tokens_reverse_kl(model_folder, teacher, logp):
    batch = made_up_samples((20, 30, 25, 55), (1.0, 1.0, 0.0, 1.0))  # the third failed
    student, judge = reference_model(model_folder), reference_model(teacher)
    ours = [reference_logprobs(student, each, 0.7) for each in batch]
    costs = [(its - reference_logprobs(judge, each, 0.7)).detach() for each, its in zip(batch, ours, strict=True)]
    (sum((costs[n] * ours[n]).sum() for n in (0, 1, 3)) / len(torch.cat(ours))).backward()

    trainer = trainer_for(model_folder, algorithm="distill", teacher=str(teacher), logp=logp, temperature=0.7)
    metrics = trainer.update(batch)
    assert metrics["train/teacher_kl"] == pytest.approx(float(torch.cat(costs).mean()), abs=1e-4)
    for key, gradient in copied(trainer.gradients()).items():
        expected = student.get_parameter(key).grad
        assert (gradient - expected).norm() <= 1e-3 * expected.norm(), key


def test_a_teacher_with_other_tokens_or_without_weights_is_refused_before_the_queue(tmp_path, model_folder):
    def refusals(folder):
        return list(problems(small_job(tmp_path, model_folder, algorithm="distill", teacher=str(folder))))

    swapped, empty = (tiny_model(tmp_path / name) for name in ("swapped", "empty"))
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    (empty / "model.safetensors").unlink()
    assert "2 of the model's tokens are not the teacher's, the first being 'a'" in refusals(swapped)[0]
    assert "has no model.safetensors" in refusals(empty)[0]
    assert "there is no folder" in refusals(tmp_path / "absent")[0]
    assert refusals(model_folder) == []


@pytest.mark.long
def test_layouts_agree(tmp_path, model_folder, teacher):
    settings = {"algorithm": "distill", "teacher": str(teacher)}
    layouts = {"one": (1, {}), "tp-pp": (4, {"tp": 2, "pp": 2}), "cp-dp": (4, {"cp": 2})}
    cases = {
        name: {"model": str(model_folder), "ranks": ranks, "settings": settings | layout}
        for name, (ranks, layout) in layouts.items()
    }
    layout_cases.train("tests.support.layouts", tmp_path, cases)
    one, *others = (layout_cases.outcome(tmp_path / name) for name in cases)
    for other in others:
        assert other["metrics"]["train/teacher_kl"] == pytest.approx(one["metrics"]["train/teacher_kl"], abs=1e-5)
        torch.testing.assert_close(other["gradients"], one["gradients"], atol=1e-5, rtol=1e-3)


@pytest.mark.long
def test_a_job_without_answers_nears_its_teacher_on_held_out_prompts(tmp_path):
    project = SweepProject(tmp_path / "project", scripted=False)
    student, teacher = tiny_model(project.root / "model"), tiny_model(project.root / "teacher", "qwen3", **TEACHER)
    project.write("data.jsonl", "".join(json.dumps({"prompt": f"Say {n}."}) + "\n" for n in range(64)))
    small = {"rollout": {"engine": "embedded"}, "prompts_per_step": 16, "max_response_len": 8, "lr": 3e-3}
    project.configure(algorithm="distill", teacher="./teacher", steps=20, **small)
    try:
        project.rollcall("try", "tiny-bf16-site-vllm")
        project.rollcall("run", patience_s=600)
        (job,) = project.jobs()
        project.rollcall("verify", str(project.runs / job["id"]), "--unpack", str(tmp_path / "unpacked"))
        project.rollcall("report", "-o", str(tmp_path / "report"))
    finally:
        project.clean_up()
    assert job["summary"]["teacher_kl_last"] < 0.8 * job["summary"]["teacher_kl_first"]
    assert "KL divergence from the teacher" in (tmp_path / "report/report.html").read_text()
    assert "teacher: ./teacher" in (tmp_path / "unpacked/configs/job-master.yaml").read_text()
    held_out = [f"Say {n}." for n in range(64, 96)]
    before, after = (
        sum(distillation.divergences(str(folder), distillation.load(str(teacher)), held_out, 8))
        for folder in (student, project.runs / job["id"] / "checkpoints/hf")
    )
    assert after < 0.8 * before
